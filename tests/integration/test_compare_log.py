import shutil

import pytest
from support.colour_bundles import write_segmenter
from support.processes import parse_json_lines, run_edge, write_config

LOG = "logs/000001.sqlite"


@pytest.fixture(scope="module")
def directory(tmp_path_factory, row):
    """Two bundles, and the log and video of a drive with the first."""
    directory = tmp_path_factory.mktemp("bundles")
    write_segmenter(directory / "no_disease", lesion_bias=-99)
    write_segmenter(directory / "all_disease", lesion_bias=99)
    row.write_video(directory / "row.avi", 1.5)
    config = write_config(directory, "row.avi", top='bundle = "no_disease"\nlog = { video = true }')
    result = run_edge("run", "--config", config)
    assert result.returncode == 0, result.stderr
    return directory


def test_bundle_that_sees_disease_everywhere_raises_rates(directory):
    result = run_edge("compare", "no_disease", "all_disease", LOG, "--json", cwd=directory)
    [row] = parse_json_lines(result.stdout)
    assert (row["verdict"], row["frames_missing"]) == ("different", 0)
    assert row["new_l"] > row["old_l"] > 0
    for section in row["sections"]:
        assert section["old_raised_m"] == 0 < section["newly_raised_m"] <= row["differing_m"]
    assert {(frame["old"], frame["new"]) for frame in row["disagreements"]} == {
        ("foliage", "treated disease")
    }


def test_bundle_agrees_with_itself(directory):
    result = run_edge("compare", "no_disease", "no_disease", LOG, cwd=directory)
    assert "where the bundles disagree: 0." in result.stdout
    assert result.stdout.endswith("Verdict: both bundles command the same rates.\n")


def test_log_without_video_is_rejected(directory, tmp_path):
    result = run_edge(
        "compare",
        "no_disease",
        "all_disease",
        shutil.copy(directory / LOG, tmp_path),
        cwd=directory,
    )
    assert result.returncode == 1
    assert "video = true" in result.stderr
