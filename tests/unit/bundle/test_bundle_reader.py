import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny_bundles import CLASSIFIER, copy_bundle, edit_manifest

import edge
from edge.bundle import reader, writer
from edge.bundle.reader import BundleError, open_bundle
from edge.bundle.starters import STARTERS, get_default_starter
from edge.errors import EdgeError

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.text(max_size=3),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text(max_size=3), values),
    max_leaves=4,
)


@pytest.fixture
def directory(tmp_path):
    return copy_bundle(CLASSIFIER, tmp_path / "copy")


def serialize_with_pickle(arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize("path", sorted(STARTERS.iterdir()), ids=lambda path: path.name)
def test_starter_opens_by_name_and_is_publishable(path):
    starter = open_bundle(type(path)(path.name))
    assert (starter.path, starter.manifest.crop) == (path, path.name.split("-")[0])
    assert all(dataset.credit for dataset in starter.manifest.training_data)
    assert max(map(len, starter.files.values())) < 50e6
    assert not any(b"site-packages" in content for content in starter.files.values())


def test_starters_fit_in_a_wheel_of_100_mb():
    assert sum(path.stat().st_size for path in STARTERS.glob("*/*")) < 95e6


def test_local_bundle_takes_precedence_over_a_starter_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_bundle(CLASSIFIER, tmp_path / "grape-nano")
    assert edge.load("grape-nano").manifest.task == "classification"


def test_missing_path_that_ends_in_a_starters_name_is_an_error(tmp_path):
    with pytest.raises(BundleError, match="No such file"):
        open_bundle(tmp_path / "grape-nano")


def test_crop_without_a_starter_asks_for_a_bundle():
    with pytest.raises(EdgeError, match="'apple' has no starter"):
        get_default_starter("apple")


@pytest.mark.parametrize("has_subdirectory", [False, True])
def test_zip_opens_like_its_directory(directory, tmp_path, has_subdirectory):
    root_and_base = (tmp_path, "copy") if has_subdirectory else (directory, ".")
    archive = shutil.make_archive(tmp_path / "bundle", "zip", *root_and_base)
    assert open_bundle(tmp_path / archive).files == open_bundle(directory).files


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "fp32.onnx").write_bytes(b"x"), "hash of fp32.onnx"),
        (lambda path: (path / "head.npz").unlink(), "head.npz is missing"),
        (lambda path: (path / "manifest.json").unlink(), "no manifest.json"),
        (lambda path: (path / "manifest.json").write_text("{"), "not valid JSON"),
        (lambda path: (path / "manifest.json").write_text("[]"), "expected an object"),
        (lambda path: edit_manifest(path, format_version=4, new=1), "version 4 is newer"),
        (lambda path: edit_manifest(path, files={}), "no SHA-256 for"),
        (lambda path: edit_manifest(path, files={"../secret": "0"}), "should match pattern"),
        (lambda path: edit_manifest(path, classes=["healthy", "late_blight"]), "does not fit"),
        (lambda path: edit_manifest(path, default_treats=["rust"]), "default_treats names .'rust"),
        (shutil.rmtree, "No such file"),
    ],
)
def test_damaged_bundle_error_names_the_cause(directory, damage, message):
    damage(directory)
    with pytest.raises(BundleError, match=message):
        edge.load(directory)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_manifest_saved_by_a_windows_editor_opens(directory, encoding):
    expected = open_bundle(directory).manifest
    text = (directory / "manifest.json").read_text()
    (directory / "manifest.json").write_text(text, encoding=encoding, newline="\r\n")
    assert open_bundle(directory).manifest == expected


@settings(max_examples=30)
@given(
    version=st.sampled_from([1, 2, 3]),
    key=st.sampled_from(["format_version", "task", "classes", "inputs", "thresholds", "name"]),
    value=JSON_VALUES,
)
def test_any_manifest_value_opens_or_raises_bundle_error(tmp_path, version, key, value):
    fields = json.loads(zipfile.Path(CLASSIFIER, "manifest.json").read_text())
    fields |= {"format_version": version, "files": {}, "variants": [], key: value}
    (tmp_path / "manifest.json").write_text(json.dumps(fields))
    try:
        assert open_bundle(tmp_path).manifest.format_version == 3
    except BundleError as error:
        assert "manifest.json" in str(error)


def test_truncated_zip_is_refused(tmp_path):
    (tmp_path / "cut.zip").write_bytes(CLASSIFIER.read_bytes()[:10_000])
    with pytest.raises(BundleError, match="damaged zip"):
        open_bundle(tmp_path / "cut.zip")


def test_oversized_bundle_is_refused(monkeypatch):
    monkeypatch.setattr(reader, "MAX_BUNDLE_BYTES", 1000)
    with pytest.raises(BundleError, match="unpacked"):
        open_bundle(CLASSIFIER)


def test_zip_entry_outside_the_bundle_is_refused(tmp_path):
    path = shutil.copyfile(CLASSIFIER, tmp_path / "bundle.zip")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../outside", "")
    with pytest.raises(BundleError, match="points outside"):
        open_bundle(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"temperature": np.array([{}], object)}, "not plain arrays"),
        ({"temperature": np.ones(())}, "lacks the arrays unsure_below"),
    ],
)
def test_invalid_head_is_refused(tmp_path, arrays, message):
    path = copy_bundle(CLASSIFIER, tmp_path / "b", {"head.npz": serialize_with_pickle(arrays)})
    with pytest.raises(BundleError, match=message):
        edge.load(path)


def test_variant_that_fails_its_probes_is_refused(tmp_path):
    probes = open_bundle(CLASSIFIER).read_arrays("probes.npz")
    files = {"probes.npz": writer.serialize_arrays(probes | {"images": 255 - probes["images"]})}
    model = edge.load(copy_bundle(CLASSIFIER, tmp_path / "b", files), runtime="onnxruntime")
    with pytest.raises(BundleError, match="computes wrongly on this device"):
        model.network(model.manifest.inputs.photo)


@pytest.mark.parametrize("name", ["bundle", "bundle.zip"])
def test_interrupted_write_leaves_nothing(tmp_path, monkeypatch, name):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "rename_durably", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        copy_bundle(CLASSIFIER, tmp_path / name)
    assert list(tmp_path.iterdir()) == []
