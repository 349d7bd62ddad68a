import shutil

import pytest
from support.tiny_bundles import CLASSIFIER, LEAF_IMAGES, SEGMENTER, copy_bundle, edit_manifest

import edge
from edge.bundle import reader, starters
from edge.bundle.installation import BundleSlot
from edge.bundle.reader import BundleError, open_bundle
from edge.bundle.writer import derive_bundle
from edge.inference import model
from edge.inference.model import find_bundle, find_stages
from edge_training.export_cli import export


@pytest.fixture
def two_stage_path(tmp_path):
    second_stage = copy_bundle(SEGMENTER, tmp_path / "second")
    return copy_bundle(SEGMENTER, tmp_path / "first", second_stage=second_stage)


@pytest.fixture
def starter_directory(tmp_path, monkeypatch):
    """Replace the starters by a tiny `grape-nano` that refers to a tiny `grape-large`."""
    directory = tmp_path / "starter"
    large = copy_bundle(SEGMENTER, directory / "grape-large")
    copy_bundle(SEGMENTER, directory / "grape-nano", second_stage=large)
    shutil.rmtree(directory / "grape-nano/second_stage")
    for module in (reader, starters, model):
        monkeypatch.setattr(module, "STARTERS", directory)
    for module in (reader, starters):
        monkeypatch.setattr(module, "STARTER_NAMES", ("grape-nano", "grape-large"))
    return directory


def test_single_stage_bundle_has_no_second_stage():
    assert open_bundle(SEGMENTER).second_stage is None


@pytest.mark.parametrize("name", ["bundle", "bundle.zip"])
def test_embedded_stage_of_an_earlier_release_is_stored_unchanged(tmp_path, name):
    bundle = open_bundle(copy_bundle(SEGMENTER, tmp_path / name, second_stage=SEGMENTER))
    assert bundle.second_stage.get_stored_files() == open_bundle(SEGMENTER).get_stored_files()


def test_zipped_directory_keeps_its_second_stage(two_stage_path, tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, two_stage_path.name)
    assert open_bundle(tmp_path / archive).second_stage.manifest.name == "second"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda path: (path / "fp32.onnx").write_bytes(b"x"),
            "second_stage: the SHA-256 hash of fp32",
        ),
        (lambda path: edit_manifest(path, name="edited"), "second_stage.sha256 is"),
        (shutil.rmtree, "second_stage: not a bundle"),
    ],
)
def test_damaged_second_stage_is_refused_on_opening(two_stage_path, damage, message):
    damage(two_stage_path / "second_stage")
    with pytest.raises(BundleError, match=message):
        open_bundle(two_stage_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crop": "apple"}, "has crop 'apple', but the first stage has 'tomato'"),
        ({"classes": ["healthy", "late_blight", "rust"]}, "has diseases"),
        ({"second_stage": CLASSIFIER}, "has two stages"),
    ],
)
def test_mismatched_second_stage_is_not_written(tmp_path, changes, message):
    second_stage = copy_bundle(CLASSIFIER, tmp_path / "second", **changes)
    with pytest.raises(BundleError, match=message):
        copy_bundle(CLASSIFIER, tmp_path / "first", second_stage=second_stage)
    assert not (tmp_path / "first").exists()


def test_first_stage_edited_to_other_diseases_is_refused(two_stage_path):
    edit_manifest(two_stage_path, lesion_channels={"lesion": "rust"}, default_treats=["rust"])
    with pytest.raises(BundleError, match="has diseases"):
        open_bundle(two_stage_path)


def test_photos_use_an_embedded_second_stage(two_stage_path):
    [result] = edge.grade(LEAF_IMAGES / "leaf-0.png", bundle=two_stage_path)
    assert result.to_dict()["bundle"] == "second"
    assert find_bundle(two_stage_path, "grape", "frames").manifest.name == "first"


@pytest.mark.parametrize(("canopy", "expected_name"), [(True, "first"), (False, "second")])
def test_only_the_canopy_of_a_video_uses_the_first_stage(
    two_stage_path, row, tmp_path, canopy, expected_name
):
    row.write_video(tmp_path / "drive.avi", speed_m_s=3, fps=1)
    result, *_ = edge.grade(tmp_path / "drive.avi", bundle=two_stage_path, canopy=canopy)
    assert result.to_dict()["bundle"] == expected_name


def test_precision_that_only_the_first_stage_has_selects_it(tmp_path):
    variant = open_bundle(SEGMENTER).manifest.variants[0]
    second_stage = copy_bundle(SEGMENTER, tmp_path / "second", variants=[variant])
    variants = [variant, variant.model_copy(update={"precision": "int8"})]
    path = copy_bundle(SEGMENTER, tmp_path / "first", second_stage=second_stage, variants=variants)
    assert edge.load(path, precision="int8").manifest.name == "first"
    assert edge.load(path, precision=variant.precision).manifest.name == "second"


def test_nano_starters_name_means_nano_for_photos(starter_directory):
    model = edge.load("grape-nano")
    assert model.manifest.name == "grape-nano"
    assert model.bundle.second_stage.path == starter_directory / "grape-large"


def test_large_starter_is_refitted_behind_its_nano(starter_directory):
    stages = find_stages(starter_directory / "grape-large", "grape")
    assert [stage.manifest.name for stage in stages] == ["grape-nano", "grape-large"]
    assert find_stages(starter_directory / "grape-nano", "grape")[0] is None


def test_installed_starter_survives_a_release_that_replaces_it(starter_directory, tmp_path):
    nano = open_bundle(starter_directory / "grape-nano")
    BundleSlot(tmp_path / "installed.zip").install(nano, None)
    shutil.rmtree(starter_directory)
    installed = open_bundle(tmp_path / "installed.zip")
    assert installed.sha256 == nano.sha256
    assert installed.second_stage.files == nano.second_stage.files


def test_referenced_starter_with_another_hash_is_refused(starter_directory):
    edit_manifest(starter_directory / "grape-large", thresholds={"leaf": 0.4})
    with pytest.raises(BundleError, match=r"second_stage\.sha256 is"):
        _ = open_bundle(starter_directory / "grape-nano").second_stage


def test_installing_over_a_directory_removes_its_second_stage(two_stage_path):
    BundleSlot(two_stage_path).install(open_bundle(SEGMENTER), None)
    assert not (two_stage_path / "second_stage").exists()


def test_refitted_first_stage_drops_the_stage_that_was_not_refitted(two_stage_path, tmp_path):
    parent = open_bundle(two_stage_path)
    assert derive_bundle(tmp_path / "site", parent, {}, {}, "photos").second_stage is None


def test_export_embeds_a_starter_and_keeps_the_graphs(starter_directory, tmp_path):
    export(SEGMENTER, tmp_path / "out", second_stage="grape-large")
    shutil.rmtree(starter_directory)
    bundle = open_bundle(tmp_path / "out")
    assert bundle.second_stage.manifest.name == "grape-large"
    assert bundle.files == open_bundle(SEGMENTER).files


def test_export_removes_a_second_stage(two_stage_path, tmp_path):
    export(two_stage_path, tmp_path / "out", second_stage="none")
    assert open_bundle(tmp_path / "out").second_stage is None
