from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.errors import EdgeError
from edge.files import tables

CELL = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12).map(str.strip)
FORMULA = st.sampled_from(["=1", "'=1", "-3", "@a"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


@given(st.lists(st.tuples(CELL.filter(bool), CELL | FORMULA), max_size=5))
def test_any_text_survives_a_round_trip(path, pairs):
    rows = [{"file": name, "label": label} for name, label in pairs]
    tables.write_table(path, rows, ["file", "label"])
    assert tables.read_table(path, "file").rows == rows


@given(CELL | FORMULA)
def test_escaped_text_is_never_a_formula(text):
    assert not tables.escape_formula(text).startswith(("=", "@", "+"))


@given(st.binary(max_size=80))
def test_any_bytes_give_a_table_or_edge_error(path, content):
    path.write_bytes(b"file;label\n" + content)
    with suppress(EdgeError):
        assert all(set(row) == {"file", "label"} for row in tables.read_table(path, "file").rows)


def test_oversized_table_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(EdgeError, match="larger than 100 MB"):
        tables.read_table(tmp_path / "large.csv", "file")


@pytest.mark.parametrize("name", ["image_name", "Image Name", "imageName", "image.name", "FILE"])
def test_file_column_is_found_under_its_common_names(path, name):
    path.write_text(f"plot,{name}\n1,a.jpg\n")
    assert tables.read_table(path, tables.FILE_COLUMN_NAMES).rows == [
        {"plot": "1", "file": "a.jpg"}
    ]


@pytest.mark.parametrize("name", ["severity_pct", "Severity (%)", "severity %", "Severity [%]"])
def test_percent_sign_in_a_header_matches_pct(path, name):
    path.write_text(f"file;{name}\na;12,5 %\n")
    table = tables.read_table(path, "file")
    assert table.parse_number(table.rows[0], table.find_column("severity_pct")) == 12.5


def test_missing_column_error_lists_actual_columns(path):
    path.write_text("Trial 7\nphoto id;plot\n")
    with pytest.raises(EdgeError, match="no column named 'file'; its columns are: photo id, plot"):
        tables.read_table(path, tables.FILE_COLUMN_NAMES)


def test_layout_locates_every_record(path):
    path.write_bytes(b'\xef\xbb\xbfTitle\r\n;file;note\r\n;a;"two\nlines"\r\n;;\r\n;b;x\r\n')
    table = tables.read_table(path, "file")
    assert (table.encoding, table.delimiter) == ("utf-8-sig", ";")
    assert table.column_indices == {"file": 1, "note": 2}
    assert table.row_lines == [2, 5]
    with pytest.raises(EdgeError, match="line 6: note is 'x', not a number"):
        table.parse_number(table.rows[1], "note")


def test_repeated_header_of_concatenated_files_is_skipped(path):
    path.write_text("file,plot\na,1\nfile,plot\nb,2\n")
    assert [row["file"] for row in tables.read_table(path, "file").rows] == ["a", "b"]
