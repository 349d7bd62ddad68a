import csv
import json
import subprocess
from pathlib import Path

import cv2
import pytest
from PIL import Image
from support.processes import parse_json_lines, require_program
from support.synthetic_leaves import draw_striped_leaf
from support.synthetic_sheets import arrange_cells, draw_blank_cell, draw_cell
from support.video_logs import write_video_log
from typer.testing import CliRunner

import edge
from edge.cli import build_app
from edge.cli.batch import BatchOptions, BatchProcessor
from edge.errors import EdgeError
from edge.imaging import reader
from edge.perception.photo_jobs import create_grading_runner

META = "File name;Treatment;Plot\nimg_0;=copper;1\nIMG_1.png;=Copper ;2\n"
META += "photos\\IMG_2.PNG;none $x$;3\nIMG_9.png;none;4\n"


@pytest.fixture
def run_grade(tmp_path, monkeypatch, stub_model):
    """Run `edge grade` in `tmp_path`, which has four photos, with the fixed model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("edge.inference.model.load_model", lambda *_, **__: stub_model)
    Path("photos").mkdir()
    for index, fraction in enumerate((0, 0.1, 0.3, 0.6)):
        cv2.imwrite(f"photos/IMG_{index}.png", draw_striped_leaf(fraction))
    Path("meta.csv").write_text(META)
    app = build_app("grade")
    return lambda line: CliRunner().invoke(app, ["grade", *line.split()], catch_exceptions=False)


def read_csv(text):
    return list(csv.DictReader(text.splitlines()))


def write_video(path, fractions, fps=5):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), fps, (400, 400))
    for fraction in fractions:
        writer.write(draw_striped_leaf(fraction))
    writer.release()


def probe_video(path):
    command = [require_program("ffprobe"), "-v", "error", "-count_frames", "-show_streams"]
    [stream] = json.loads(subprocess.check_output([*command, "-of", "json", path]))["streams"]
    return int(stream["nb_read_frames"]), stream["r_frame_rate"]


def test_meta_is_joined_and_unmatched_names_are_reported(run_grade):
    result = run_grade("photos --meta meta.csv --out leaves.csv")
    rows = read_csv(Path("leaves.csv").read_text())
    assert [row["Treatment"] for row in rows] == ["'=copper", "'=copper", "none $x$", ""]
    assert "for: photos/IMG_3.png" in result.stderr
    assert "meta.csv: IMG_9.png" in result.stderr


def test_summary_has_a_row_for_each_group_and_a_figure(run_grade):
    result = run_grade("photos --meta meta.csv --by treatment --json")
    copper, untreated, unlisted = parse_json_lines(result.stdout)
    assert copper["plots"] == 2
    assert copper["incidence_pct"] == 50
    assert untreated["incidence_pct"] == 100
    assert copper["severity_se"] == pytest.approx(5, abs=0.5)
    assert unlisted["Treatment"] == "(not listed)"
    assert cv2.imread("edge-summary.png") is not None


def test_csv_starts_with_released_columns_and_records_provenance(run_grade, stub_model):
    row = read_csv(run_grade("photos --scale eppo --csv").stdout)[2]
    released = ["path", "status", "severity_pct", "grade", "lesion_count", "leaf", "corrected"]
    assert list(row)[:8] == [*released, "message"]
    assert (row["grade"], row["scale"], row["edge_version"]) == ("5", "eppo", edge.__version__)
    assert row["bundle"] == stub_model.manifest.name
    assert row["bundle_sha256"] == stub_model.bundle.sha256


def test_existing_output_is_not_overwritten(run_grade):
    with pytest.raises(EdgeError, match="exists already"):
        run_grade("photos --out meta.csv")


def test_sheet_with_an_invisible_leaf_gets_no_treatments_and_fails(run_grade):
    cv2.imwrite("sheet.png", arrange_cells([draw_blank_cell(), draw_cell(20), draw_cell(40)]))
    Path("meta.csv").write_text("file,leaf,treatment\nsheet,1,a\nsheet,2,b\nsheet,3,c\n")
    result = run_grade("sheet.png --meta meta.csv --json")
    assert [row["treatment"] for row in parse_json_lines(result.stdout)] == [None, None]
    assert "2 leaves were found, and meta.csv lists 3" in result.stderr
    assert result.exit_code == 1


def test_every_tiff_page_gets_a_row_and_an_overlay(run_grade):
    first, second = (
        Image.fromarray(draw_striped_leaf(fraction)[..., ::-1]) for fraction in (0.1, 0.5)
    )
    first.save("scan.tif", save_all=True, append_images=[second])
    rows = read_csv(run_grade("photos/IMG_0.png scan.tif --csv --overlay drawn").stdout)
    assert [(row["page"], row["grade"]) for row in rows] == [("", "0"), ("1", "3"), ("2", "5")]
    assert Path("drawn/scan.tif.2.overlay.jpg").is_file()


def test_skipped_files_are_named(run_grade, caplog):
    for name in ("IMG_4.CR2", "notes.txt"):
        Path("photos", name).touch()
    assert len(parse_json_lines(run_grade("photos --json").stdout)) == 4
    assert "skipped 1 files that are not photos: 'IMG_4.CR2'" in caplog.text


def test_photo_that_exhausts_memory_fails_alone(run_grade, monkeypatch):
    convert = reader.convert_to_bgr

    def convert_or_fail(image, reduction):
        if image.filename.endswith("IMG_1.png"):
            raise MemoryError
        return convert(image, reduction)

    monkeypatch.setattr(reader, "convert_to_bgr", convert_or_fail)
    rows = parse_json_lines(run_grade("photos --json").stdout)
    assert [row["status"] for row in rows] == ["ok", "error", "ok", "ok"]
    assert "not enough memory" in rows[1]["message"]


def test_video_gives_a_row_for_each_frame_and_an_overlay_video(run_grade):
    write_video("walk.avi", [0.1, 0.2, 0.3, 0.4])
    rows = parse_json_lines(run_grade("walk.avi --canopy --json --overlay drawn").stdout)
    assert [(row["frame"], row["time_s"]) for row in rows] == [
        (index, index / 5) for index in range(4)
    ]
    assert [row["severity_pct"] for row in rows] == pytest.approx([10, 20, 30, 40], abs=2)
    assert probe_video("drawn/walk.avi.overlay.mp4") == (4, "5/1")


def test_damaged_video_fails_alone(run_grade):
    Path("cut.mp4").write_bytes(b"not a video")
    result = run_grade("cut.mp4 photos/IMG_0.png --json")
    assert [row["status"] for row in parse_json_lines(result.stdout)] == ["error", "ok"]
    assert result.exit_code == 1


def test_field_log_is_sampled_by_time_for_each_camera(run_grade, tmp_path, row):
    write_video_log(tmp_path, row)
    result = run_grade("000001.sqlite --canopy --every-s 1 --json --overlay drawn")
    positions = [
        (result_row["camera"], result_row["frame"], result_row["time_s"])
        for result_row in parse_json_lines(result.stdout)
    ]
    assert positions[:3] == [("left", 0, 0), ("left", 5, 1), ("left", 10, 2)]
    assert probe_video("drawn/000001.sqlite.left.overlay.mp4") == (12, "1/1")


def test_interrupted_run_resumes_and_repeats_only_changed_photos(
    run_grade, stub_model, monkeypatch
):
    def generate_rows():
        options = BatchOptions([Path("photos")], output_path=Path("out.csv"))
        return BatchProcessor(create_grading_runner(stub_model), options).generate_rows()

    interrupted = generate_rows()
    before = [next(interrupted) for _ in range(3)]
    interrupted.close()
    cv2.imwrite("photos/IMG_0.png", draw_striped_leaf(0.9))
    read_names = []
    read_photo = reader.read_image
    monkeypatch.setattr(
        reader, "read_image", lambda path, *rest: read_names.append(path.name) or read_photo(path)
    )
    after = list(generate_rows())
    assert sorted(read_names) == ["IMG_0.png", "IMG_3.png"]
    assert (after[0]["grade"], after[1:3]) == (9, before[1:])
    assert sorted(path.name for path in Path().iterdir()) == ["meta.csv", "out.csv", "photos"]
