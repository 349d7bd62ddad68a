import csv
import re
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from support.processes import parse_json_lines, run_edge
from support.tiny_bundles import CLASSIFIER, SEGMENTER

from edge.bundle.reader import STARTERS
from edge.config import read_config


@pytest.fixture
def directory(tmp_path, row):
    cv2.imwrite(str(tmp_path / "1 clean.png"), row.render_view(0)[0])
    (tmp_path / "2 empty.jpg").touch()
    cv2.imwrite(str(tmp_path / "3 mildew.jpg"), row.render_view(3.2)[0])
    cv2.imwrite(str(tmp_path / "4 dark.png"), row.render_view(0)[0] // 30)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (["grade"], ["severity_pct", "grade"]),
        (["grade", "--canopy"], ["canopy_cover", "severity_pct"]),
        (["diagnose"], ["label", "confidence"]),
        (["diagnose", "--canopy"], ["label", "confidence", "canopy_cover", "severity_pct"]),
    ],
)
def test_bad_photo_gets_an_error_row_and_others_are_processed(directory, command, keys):
    bundle = SEGMENTER if command[0] == "grade" else CLASSIFIER
    result = run_edge(*command, directory, directory / "absent.jpg", "--json", "--bundle", bundle)
    clean, empty, _, dark, absent = parse_json_lines(result.stdout)
    assert list(clean)[: 2 + len(keys)] == ["path", "status", *keys]
    assert [line["status"] for line in (empty, dark, absent)] == ["error", "unusable", "error"]
    assert [line[key] for line in (empty, dark) for key in keys] == [None] * 2 * len(keys)
    assert empty["message"] == "the file is empty"
    assert result.returncode == 1


def test_starter_detects_mildew_on_a_drawn_canopy(directory):
    result = run_edge(
        "grade", "--canopy", "--json", directory / "1 clean.png", directory / "3 mildew.jpg"
    )
    clean, mildew = parse_json_lines(result.stdout)
    assert clean["severity_pct"] < 1 < 5 < mildew["severity_pct"]
    assert result.returncode == 0


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(directory):
    (directory / "1 clean.png").rename(directory / "=1+1\x1b[2J.png")
    [line] = csv.DictReader(
        run_edge(
            "grade", "=1+1\x1b[2J.png", "--csv", "--bundle", SEGMENTER, cwd=directory
        ).stdout.splitlines()
    )
    assert line["path"] == "'=1+1\\x1b[2J.png"
    assert "\x1b" not in run_edge("grade", directory, "--bundle", SEGMENTER).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["grade", ".", "--bundle", STARTERS / "tomato-nano"], "cannot grade a leaf"),
        (["diagnose", ".", "--bundle", STARTERS / "grape-nano"], "lacks class scores"),
        (["grade", ".", "--bundle", "absent"], "absent: No such file"),
        (["evaluate", "absent"], "absent: no such directory"),
        (["run"], "sprayer.toml: No such file"),
        (["demo", "--source", "absent.mp4"], "absent.mp4: no such video"),
        (["demo", "--source", "2 empty.jpg"], "the file is empty"),
        (["export", ".", "--out", "bundle"], "not a run of `edge train`"),
        (["sprayer", "--pwm", "top=12"], "master switch"),
        (["sprayer", "--url", "http://127.0.0.1"], "must look like mqtt://"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(directory, arguments, cause):
    result = run_edge(*arguments, cwd=directory)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert cause in result.stderr


def test_init_writes_a_config_that_only_observes_and_never_overwrites(tmp_path):
    assert run_edge("init", "--source", 'a "b".mp4', cwd=tmp_path).returncode == 0
    path = tmp_path / "sprayer.toml"
    config = read_config(path)
    assert (config.rates, config.cameras[0].source) == (None, str(tmp_path / 'a "b".mp4'))
    path.write_text(re.sub(r"(?m)^# (\[rates\]|\w+_l_ha)", r"\1", path.read_text()))
    assert run_edge("init", cwd=tmp_path).returncode == 1
    assert read_config(path).observe_only_reason is None


def run_without_modules(modules, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    script += "from edge.cli import main; main()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_base_install_grades_and_names_missing_extras(directory):
    extras = ["torch", "timm", "onnx", "accelerate", "safetensors", "pillow_heif", "gpiod"]
    assert run_without_modules(extras, "grade", directory / "1 clean.png").returncode == 0
    (directory / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(20))
    result = run_without_modules(extras, "grade", directory / "a.heic", "--bundle", SEGMENTER)
    assert "'heic' extra" in result.stdout
    for command in ("train", "export"):
        assert (
            "'train' extra"
            in run_without_modules(extras, command, directory, "--out", directory / "new").stderr
        )


def test_help_lists_every_command_in_the_docs_without_heavy_imports():
    help_text = run_without_modules(["numpy", "cv2", "torch", "onnxruntime"], "--help").stdout
    root = Path(__file__).parents[3]
    manual = "".join(path.read_text() for path in [root / "README.md", *root.glob("docs/*.md")])
    documented_names = set(re.findall(r"(?m)(?:`|^|bin/)edge ([a-z]+)\b(?=[ `\n])", manual))
    assert {"demo", "train", "export"} <= documented_names
    assert [name for name in documented_names if not re.search(rf"\b{name}  ", help_text)] == []
