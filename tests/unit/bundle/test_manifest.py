import json
from datetime import datetime, timedelta, timezone
from importlib.metadata import version

import pytest
from pydantic import ValidationError
from support.tiny_bundles import (
    CLASSIFIER,
    FIXTURES,
    LEAF_IMAGES,
    SEGMENTER,
    YELLOW_BGR,
    copy_bundle,
    draw_frame,
)

import edge
from edge.bundle.agronomy import is_healthy_name
from edge.bundle.manifest import GradeScale, Manifest
from edge.bundle.reader import open_bundle
from edge.bundle.writer import derive_bundle, save_bundle

INPUTS = {"photo": (64, 64), "frame": (64, 96), "portrait_frame": (96, 64)}
RELEASED_CASES = [
    pytest.param(path.parent, case, id=f"{path.parts[-3]}-{case['bundle']}-{case['options']}")
    for path in sorted(FIXTURES.glob("*/bundles/results.json"))
    for case in json.loads(path.read_text())
]


@pytest.mark.parametrize(("directory", "case"), RELEASED_CASES)
def test_released_bundle_gives_the_results_of_its_release(directory, case):
    predict = getattr(edge, case["function"])
    results = predict(directory / "images", bundle=directory / case["bundle"], **case["options"])
    for result, expected in zip(results, case["results"], strict=True):
        assert {key: getattr(result, key) for key in expected} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_migration_supplies_the_releases_agronomy(release):
    segmenter = open_bundle(FIXTURES / release / "bundles" / "segmenter.zip").manifest
    classifier = open_bundle(FIXTURES / release / "bundles" / "classifier.zip").manifest
    assert [
        (
            manifest.name,
            manifest.task,
            manifest.crop,
            manifest.default_treats,
            manifest.thresholds.disease_pct,
        )
        for manifest in (segmenter, classifier)
    ] == [
        ("segmenter", "segmentation", "grape", ["downy_mildew"], 2),
        ("classifier", "classification", "tomato", ["late_blight"], 10),
    ]


def test_written_manifest_has_the_keys_of_format_3(tmp_path):
    stored = json.loads((copy_bundle(SEGMENTER, tmp_path / "b") / "manifest.json").read_text())
    sections = [stored, stored["inputs"], stored["thresholds"], stored["grade_scale"]]
    assert [" ".join(section) for section in (*sections, stored["variants"][0])] == [
        "format_version name created edge_version parent_sha256 task crop classes healthy_classes "
        "lesion_channels default_treats grade_scale inputs outputs method thresholds architecture "
        "second_stage variants files training_data",
        "photo frame portrait_frame poses canonical_pose leaf_passes",
        "leaf least_leaf symptom_floor lesion_full healthy_pct other_pct other_ratio "
        "diseased_above disease_pct max_rate_pct",
        "name grades edges_pct",
        "precision runtimes file weights_file probe_tolerance accuracy float_layers",
    ]


def test_derived_bundle_records_its_provenance(tmp_path):
    parent = open_bundle(CLASSIFIER)
    save_bundle(derive_bundle(tmp_path / "north-block.zip", parent, {}, {}, "photos"))
    manifest = open_bundle(tmp_path / "north-block.zip").manifest
    assert (manifest.name, manifest.parent_sha256) == ("north-block", parent.sha256)
    assert manifest.edge_version == version("edge-sprayer")
    assert timedelta(0) <= datetime.now(timezone.utc) - manifest.created < timedelta(minutes=1)


@pytest.mark.parametrize(
    "name", ["healthy", "Healthy", "corn_healthy", "Tomato___healthy", "HealthyLeaf", "0-healthy"]
)
def test_name_is_healthy(name):
    assert is_healthy_name(name)


@pytest.mark.parametrize(
    "name", ["unhealthy", "Tomato___unhealthy", "not_healthy", "Non-Healthy", "UnHealthy", "rust"]
)
def test_name_is_not_healthy(name):
    assert not is_healthy_name(name)


def test_new_classifier_derives_the_roles_of_its_classes():
    classes = ["Tomato___healthy", "Tomato___Late_blight", "Tomato___mosaic_virus"]
    manifest = Manifest(
        task="classification", crop=" Tomato", classes=classes, inputs=INPUTS, outputs={}
    )
    assert (manifest.crop, manifest.diseases) == ("tomato", classes[1:])
    assert manifest.default_treats == classes[1:2]


def test_changing_classes_keeps_stated_roles_and_derives_new_ones():
    manifest = open_bundle(CLASSIFIER).manifest.copy_with(default_treats=["mosaic_virus"])
    changed = manifest.copy_with(classes=["mosaic_virus", "corn_healthy", "leaf_mold"])
    assert changed.healthy_classes == ["corn_healthy"]
    assert changed.default_treats == ["mosaic_virus", "leaf_mold"]


@pytest.mark.parametrize(("name", "severity_pct"), [("corn_healthy", 0), ("unhealthy", 100)])
def test_canopy_severity_follows_the_healthy_classes(tmp_path, name, severity_pct):
    path = copy_bundle(CLASSIFIER, tmp_path / "b", classes=["healthy", name, "mosaic_virus"])
    [result] = edge.diagnose(draw_frame(YELLOW_BGR), bundle=path, canopy=True)
    assert (result.label, result.severity_pct) == (name, severity_pct)


def test_segmenter_grades_on_its_own_scale(tmp_path):
    scale = GradeScale(name="coffee", grades=(0, 10, 20), edges_pct=(20,))
    path = copy_bundle(SEGMENTER, tmp_path / "b", crop="coffee", grade_scale=scale)
    assert [result.grade for result in edge.grade(LEAF_IMAGES, bundle=path)] == [10, 20, 20]


@pytest.mark.parametrize("edges_pct", [(5,), (30, 20), (0, 20), (50, 100)])
def test_invalid_grade_scale_is_refused(edges_pct):
    with pytest.raises(ValidationError, match="edges_pct"):
        GradeScale(grades=(0, 1, 2, 3), edges_pct=edges_pct)


def test_bundle_of_format_2_serves_any_crop_without_a_starter():
    manifest = open_bundle(CLASSIFIER).manifest
    assert [crop for crop in ("grape", "tomato", "apple") if manifest.supports_crop(crop)] == [
        "tomato",
        "apple",
    ]


def test_bundle_of_format_3_serves_only_its_crop(tmp_path):
    manifest = open_bundle(copy_bundle(CLASSIFIER, tmp_path / "b", crop="apple")).manifest
    assert [crop for crop in ("tomato", "apple", "pear") if manifest.supports_crop(crop)] == [
        "apple"
    ]
