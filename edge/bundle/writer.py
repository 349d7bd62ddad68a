"""Write a bundle atomically."""

from __future__ import annotations

import hashlib
import io
import tempfile
import zipfile
from collections.abc import Mapping
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.manifest import Manifest, StageReference, TrainingSet
from edge.bundle.reader import Bundle, check_stages_match, derive_bundle_name
from edge.errors import EdgeError
from edge.files.atomic import rename_durably


def check_output_unused(output_path: Path) -> None:
    """Refuse an existing `output_path`, since a bundle may be the only copy of a model."""
    is_directory = output_path.is_dir() and output_path.suffix.lower() != ".zip"
    if output_path.exists() and not (is_directory and not any(output_path.iterdir())):
        raise EdgeError(f"{output_path}: exists already; choose another --out, or remove it first")


def write_bundle(
    output_path: Path,
    manifest: Manifest,
    files: Mapping[str, bytes],
    second_stage: Bundle | None = None,
) -> None:
    """Write a zip file if `output_path` ends in .zip, else a directory."""
    save_bundle(assemble_bundle(output_path, manifest, files, second_stage))


def assemble_bundle(
    path: Path, manifest: Manifest, files: Mapping[str, bytes], second_stage: Bundle | None = None
) -> Bundle:
    """Return a new bundle in memory, which embeds `second_stage` and no other.

    Sets the manifest's hashes, creation time and edge version, and its name if that is empty.
    """
    reference = None
    if second_stage:
        check_stages_match(manifest, second_stage)
        reference = StageReference(name=second_stage.manifest.name, sha256=second_stage.sha256)
    manifest = manifest.copy_with(
        name=manifest.name or derive_bundle_name(path),
        created=datetime.now(timezone.utc).replace(microsecond=0),
        edge_version=version("edge-sprayer"),
        second_stage=reference,
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    )
    stored_manifest = f"{manifest.model_dump_json(indent=1)}\n".encode()
    return Bundle(path, manifest, stored_manifest, files, second_stage)


def save_bundle(bundle: Bundle) -> None:
    """Write `bundle` to its `path`, which must be unused."""
    output_path = bundle.path
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".edge-export-", dir=output_path.parent) as directory:
        staging_path = Path(directory, "bundle")
        if output_path.suffix.lower() == ".zip":
            staging_path.write_bytes(serialize_zip(bundle.get_stored_files()))
        else:
            write_directory(staging_path, bundle.get_stored_files())
        check_output_unused(output_path)
        rename_durably(staging_path, output_path)


def serialize_zip(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def replace_second_stage(path: Path, parent: Bundle, second_stage: Bundle | None) -> Bundle:
    """Return a copy of the first stage of `parent` for `path`, with `second_stage`."""
    manifest = parent.manifest.copy_with(name="", parent_sha256=parent.sha256)
    return assemble_bundle(path, manifest, parent.files, second_stage)


def derive_bundle(
    path: Path,
    parent: Bundle,
    manifest_changes: Mapping[str, object],
    changed_files: Mapping[str, bytes],
    dataset_name: str,
    second_stage: Bundle | None = None,
) -> Bundle:
    """Return a copy of `parent` with the same graphs, refitted on the dataset `dataset_name`.

    The parent's accuracy figures are dropped, and so is its second stage, which was not refitted.
    """
    manifest = parent.manifest
    dataset = TrainingSet(name=dataset_name, credit="the bundle's owner", licence="not stated")
    changes = {
        "name": "",
        "parent_sha256": parent.sha256,
        "variants": [variant.model_copy(update={"accuracy": {}}) for variant in manifest.variants],
        "training_data": [*manifest.training_data, dataset],
        **manifest_changes,
    }
    files = {**parent.files, **changed_files}
    return assemble_bundle(path, manifest.copy_with(**changes), files, second_stage)


def serialize_arrays(arrays: Mapping[str, Array | None]) -> bytes:
    """Serialize `arrays` as a compressed .npz file, omitting those that are None."""
    buffer = io.BytesIO()
    present_arrays = {key: array for key, array in arrays.items() if array is not None}
    np.savez_compressed(buffer, **present_arrays)  # type: ignore[arg-type]
    return buffer.getvalue()
