import csv
import shutil

import cv2
import numpy as np
import pytest
import typer
from support.colour_bundles import (
    write_class_images,
    write_classifier,
    write_leaf_set,
    write_segmenter,
)
from support.processes import parse_json_lines, run_edge
from support.tiny_bundles import copy_bundle

import edge
from edge.cli.commands import compare
from edge.datasets.fingerprints import FingerprintIndex, compute_fingerprint
from edge.evaluation import metrics
from edge.evaluation.comparison import compare_on_dataset, compare_reports
from edge.evaluation.metadata import MetadataTable
from edge.evaluation.report import Report
from edge.perception.results import Finding
from edge_calibration.adapting import adapt_bundle


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """`bundle`; `adapted`, which learned `labelled`; and `site`, with one image of `labelled`."""
    directory = tmp_path_factory.mktemp("comparison")
    bundle = write_classifier(directory)
    write_class_images(directory / "labelled", "purple_spot", range(3))
    adapt_bundle(directory / "labelled", directory / "adapted", bundle=bundle)
    write_class_images(directory / "site", "purple_spot", range(2, 11))
    write_class_images(directory / "site", "healthy", range(8))
    return directory


def create_report(is_correct, first_index=0):
    count = len(is_correct)
    outcomes = {
        "truth": np.zeros(count, int),
        "found": np.where(is_correct, 0, 1),
        "ok": np.ones(count, bool),
        "odds": np.full((count, 2), 0.5),
    }
    findings = [Finding(path=f"{first_index + index}.png", status="ok") for index in range(count)]
    return Report(findings, [], outcomes, metrics.compute_class_metrics, ["a", "b"])


def test_new_class_makes_the_adapted_bundle_better(directory):
    result = run_edge("compare", "bundle", "adapted", "site", "--json", cwd=directory)
    [row] = parse_json_lines(result.stdout)
    accuracy = row["metrics"]["accuracy_pct"]
    assert (row["verdict"], row["photos"], row["training_photos"]) == ("better", 16, 1)
    assert (accuracy["old"], accuracy["new"], accuracy["interval"]) == (50, 100, [25, 75])
    assert {change["path"] for change in row["better"]} == {
        f"site/purple_spot/{seed}.png" for seed in range(3, 11)
    }
    assert (row["worse"], row["better"][0]["new"]) == ([], "purple_spot")


def test_reversed_comparison_prints_worse_and_draws_the_images(directory, tmp_path):
    result = run_edge("compare", "adapted", "bundle", "site", "--plots", tmp_path, cwd=directory)
    assert "Photos that got worse: 8." in result.stdout
    assert result.stdout.endswith("Verdict: the new bundle is worse.\n")
    assert cv2.imread(str(tmp_path / "worse.png")) is not None


def test_training_images_alone_give_no_verdict(directory):
    models = edge.load(directory / "bundle"), edge.load(directory / "adapted")
    comparison = compare_on_dataset(*models, directory / "labelled")
    assert (comparison.verdict, comparison.training_image_count) == ("not_held_out", 3)


def test_lower_severity_error_is_better(tmp_path):
    leaves = write_leaf_set(tmp_path / "leaves", np.linspace(0.1, 0.6, 6))
    no_lesion_model = edge.load(write_segmenter(tmp_path / "no_lesion", lesion_bias=-99))
    comparison = compare_on_dataset(
        no_lesion_model, edge.load(write_segmenter(tmp_path / "good")), leaves
    )
    [error] = [metric for metric in comparison.metrics if metric.name == "severity_error_pts"]
    assert comparison.verdict == "better"
    assert error.change == "better"
    assert error.new - error.old == pytest.approx(-35, abs=0.2)
    assert (comparison.better[0].truth, comparison.better[0].old) == (60, 0)


def test_better_severity_with_a_worse_outline_is_mixed(tmp_path):
    leaves = write_leaf_set(tmp_path / "leaves", np.linspace(0.3, 0.6, 6))
    no_lesion_model = edge.load(write_segmenter(tmp_path / "no_lesion", lesion_bias=-99))
    all_leaf_model = edge.load(write_segmenter(tmp_path / "all_leaf", leaf_bias=99))
    for path in (leaves / "images").iterdir():
        image = cv2.imread(str(path))
        image[:200][image[:200].min(axis=-1) > 200] = (255, 240, 130)  # no lesion to either model
        cv2.imwrite(str(path), image)
    assert compare_on_dataset(no_lesion_model, all_leaf_model, leaves).verdict == "mixed"


@pytest.mark.parametrize(("gained_count", "expected"), [(5, "no_clear_difference"), (6, "better")])
def test_verdict_needs_as_many_changes_as_the_sign_test(gained_count, expected):
    old = create_report(np.arange(100) < 50)
    new = create_report(np.arange(100) < 50 + gained_count)
    assert compare_reports(old, new).verdict == expected


def test_changes_within_one_group_give_no_verdict(tmp_path):
    rows = "".join(f"{index}.png,{index // 10}\n" for index in range(100))
    (tmp_path / "meta.csv").write_text(f"file,group\n{rows}")
    old, new = (create_report(np.arange(100) < count) for count in (50, 60))
    assert (
        compare_reports(old, new, MetadataTable(tmp_path / "meta.csv")).verdict
        == "no_clear_difference"
    )


def test_images_are_paired_by_path():
    is_correct = np.arange(20) % 2 == 0
    comparison = compare_reports(create_report(is_correct), create_report(is_correct[1:], 1))
    assert (comparison.image_count, comparison.better, comparison.worse) == (19, [], [])


def test_evaluate_reports_every_bundle_and_its_training_images(directory, tmp_path):
    write_class_images(tmp_path / "labelled", "healthy", range(2))
    adapt_bundle(tmp_path / "labelled", tmp_path / "tuned", bundle=directory / "bundle")
    renamed = shutil.copytree(tmp_path / "labelled", tmp_path / "renamed")
    bundles = ("--bundle", directory / "bundle", "--bundle", "tuned")
    result = run_edge("evaluate", renamed, *bundles, "--csv", cwd=tmp_path)
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [(row["bundle"], row["training_photos"]) for row in rows] == [
        ("bundle", "0"),
        ("tuned", "2"),
    ]
    assert "tuned was trained on 2 of these 2 photos" in result.stderr


def test_fingerprint_matches_a_resized_copy_and_no_other_image(row):
    image = row.render_view(0)[0]
    index = FingerprintIndex(compute_fingerprint(image)[None])
    smaller = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    assert index.contains_image(cv2.imdecode(cv2.imencode(".jpg", smaller)[1], cv2.IMREAD_COLOR))
    assert not index.contains_image(row.render_view(0.3)[0])


@pytest.mark.parametrize(
    ("first_stage", "second_stage"), [("no_lesion", "shared"), ("shared", "no_lesion")]
)
def test_two_stage_bundles_are_compared_by_the_stage_that_differs(
    tmp_path, capsys, first_stage, second_stage
):
    write_leaf_set(tmp_path / "leaves", [0.3, 0.4])
    write_segmenter(tmp_path / "shared")
    write_segmenter(tmp_path / "no_lesion", lesion_bias=-99)
    old = copy_bundle(tmp_path / "shared", tmp_path / "old", second_stage=tmp_path / "shared")
    new = copy_bundle(
        tmp_path / first_stage, tmp_path / "new", second_stage=tmp_path / second_stage
    )
    with pytest.raises(typer.Exit):
        compare.run_command(old, new, tmp_path / "leaves", as_json=True)
    [row] = parse_json_lines(capsys.readouterr().out)
    assert len(row["worse"]) == 2
