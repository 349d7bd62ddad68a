import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.files.table_editing import replace_cells
from edge.files.tables import read_table


def set_label(path, row_index, label):
    replace_cells(read_table(path, "file", "label"), [row_index], "label", label)


@pytest.mark.parametrize(
    ("row", "label", "expected"),
    [
        ("a,1,old,z", "new", "a,1,new,z"),
        ('a, "1,""5", "old" ,z', "new", 'a, "1,""5", "new" ,z'),
        ('a,5" pot,old', "new", 'a,5" pot,new'),
        ("a", "new", "a,,new"),
        ("a", "", "a"),
        ("a,1,old", 'x,"y"', 'a,1,"x,""y"""'),
        ("a,1,old", "=1+1", "a,1,'=1+1"),
    ],
)
def test_replace_cells_keeps_the_rest_of_the_row(tmp_path, row, label, expected):
    path = tmp_path / "labels.csv"
    path.write_text(f"file,,label,note\n{row}\nb,2,kept")
    set_label(path, 0, label)
    assert path.read_text() == f"file,,label,note\n{expected}\nb,2,kept"


@given(
    prefix=st.sampled_from(["", "\ufeff", "Trial\n\n", "\ufeffTrial\r\n"]),
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    notes=st.lists(st.text('aé ,;"\r\n\t\x0c\u2028'), min_size=3, max_size=3),
    row_index=st.integers(0, 2),
)
def test_replace_cells_changes_no_other_byte(
    tmp_path, prefix, delimiter, newline, notes, row_index
):
    def render_table(labels):
        quoted_notes = ['"' + note.replace('"', '""') + '"' for note in notes]
        rows = [("file", "note", "label"), *zip("abc", quoted_notes, labels, strict=True)]
        return (prefix + newline.join(map(delimiter.join, rows))).encode()

    labels = ["old", "", "old"]
    path = tmp_path / "labels.csv"
    path.write_bytes(render_table(labels))
    set_label(path, row_index, "néw")
    labels[row_index] = "néw"
    assert path.read_bytes() == render_table(labels)
