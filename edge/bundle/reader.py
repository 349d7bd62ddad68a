"""Open a bundle directory or zip file, and verify every file against the manifest."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import ValidationError

from edge.arrays import Array
from edge.bundle.manifest import MANIFEST_FILE, SECOND_STAGE, Manifest, ModelVariant
from edge.bundle.migrations import migrate_manifest
from edge.bundle.starters import STARTER_NAMES, resolve_bundle_path
from edge.bundle.starters import STARTERS as STARTERS
from edge.errors import EdgeError, format_validation_error

MAX_BUNDLE_BYTES = 2_000_000_000  # unpacked; also the limit of one ONNX file
MAX_MANIFEST_BYTES = 1_000_000


class BundleError(EdgeError):
    """A bundle that is missing, damaged or unsuitable for the job."""


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    stored_manifest: bytes = field(repr=False)  # as it was written, before any migration
    files: Mapping[str, bytes] = field(repr=False)
    embedded_stage: Bundle | None = field(default=None, repr=False)  # a starter's is not embedded

    @cached_property
    def sha256(self) -> str:
        """The hash of the stored manifest, which holds the hash of every other file."""
        return hashlib.sha256(self.stored_manifest).hexdigest()

    @cached_property
    def second_stage(self) -> Bundle | None:
        """The bundle that re-examines crops of a frame. A starter is opened on first use."""
        reference = self.manifest.second_stage
        if reference is None:
            return None
        stage = self.embedded_stage or open_bundle(STARTERS / reference.name)
        if stage.sha256 != reference.sha256.lower():
            raise BundleError(
                f"{self.path}: second_stage.sha256 is {reference.sha256}, but {stage.path} has "
                f"{stage.sha256}; copy the bundle again, or update the key after an edit"
            )
        check_stages_match(self.manifest, stage)
        return stage

    def get_stored_files(self) -> dict[str, bytes]:
        """Return all files by relative path, for a self-contained copy with the same hash.

        The manifest is last, so that a partially written directory is never a valid bundle.
        """
        stage_files = self.second_stage.get_stored_files() if self.second_stage else {}
        nested_files = {f"{SECOND_STAGE}/{name}": content for name, content in stage_files.items()}
        return {**nested_files, **self.files, MANIFEST_FILE: self.stored_manifest}

    def read_arrays(self, name: str, *required_keys: str) -> dict[str, Array]:
        """Read the .npz file `name`, which must hold `required_keys`. Nothing is unpickled."""
        try:
            with np.load(io.BytesIO(self.files[name]), allow_pickle=False) as archive:
                arrays = dict(archive)
        except (KeyError, TypeError, ValueError, EOFError, OSError, zipfile.BadZipFile) as error:
            raise BundleError(f"{self.path}: {name} is missing or not plain arrays") from error
        if missing_keys := [key for key in required_keys if key not in arrays]:
            raise BundleError(f"{self.path}: {name} lacks the arrays {', '.join(missing_keys)}")
        return arrays

    def read_versioned_arrays(
        self, name: str, max_version: int, *required_keys: str
    ) -> dict[str, Array]:
        """As `read_arrays`, for a file whose array `version` may be at most `max_version`."""
        arrays = self.read_arrays(name, "version", *required_keys)
        if (version := int(arrays["version"])) > max_version:
            raise BundleError(
                f"{self.path}: {name} has version {version}, "
                f"expected at most {max_version}; upgrade edge"
            )
        return arrays

    def read_graph(self, variant: ModelVariant) -> bytes:
        """Return the complete ONNX model of `variant`.

        Protocol Buffers parses concatenated messages as their merger, so appending the shared
        weights needs no ONNX library.
        """
        return b"".join(self.files[name] for name in variant.graph_files)


def open_bundle(path: Path) -> Bundle:
    """Open the directory or zip file at `path`, or the starter of that name."""
    path = resolve_bundle_path(path)
    try:
        if path.is_dir():
            sizes = {
                str(file.relative_to(path)): file.stat().st_size
                for file in (*path.iterdir(), *path.glob(f"{SECOND_STAGE}/*"))
                if file.is_file()
            }
            return _read_stages(path, sizes, lambda name: (path / name).read_bytes())
        with zipfile.ZipFile(path) as archive:
            members = _list_members(path, archive)
            sizes = {name: member.file_size for name, member in members.items()}
            return _read_stages(path, sizes, lambda name: archive.read(members[name]))
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BundleError(f"{path}: not a bundle directory, or a damaged zip ({error})") from error


def check_stages_match(manifest: Manifest, second_stage: Bundle) -> None:
    """Raise BundleError unless the verdicts of `second_stage` can replace those of `manifest`."""
    if second_stage.manifest.second_stage:
        raise BundleError(f"{second_stage.path}: has two stages, so it cannot be a second stage")
    for key in ("task", "crop", "healthy_classes", "diseases"):
        expected, actual = (
            sorted(value) if isinstance(value, list) else value
            for value in (getattr(manifest, key), getattr(second_stage.manifest, key))
        )
        if actual != expected:
            raise BundleError(
                f"{second_stage.path}: the second stage has {key} {actual!r}, "
                f"but the first stage has {expected!r}"
            )


def derive_bundle_name(path: Path) -> str:
    """Return the file name of `path` without a .zip suffix."""
    path = path.absolute()
    return path.stem if path.suffix.lower() == ".zip" else path.name


def _list_members(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """List the files by their path from the manifest, which is in a directory if one was zipped."""
    members = {
        PurePosixPath(member.filename.replace("\\", "/")): member for member in archive.infolist()
    }
    for name in members:
        if name.is_absolute() or ".." in name.parts:
            raise BundleError(f"{path}: the entry {str(name)!r} points outside the bundle")
    directories = {name.parent for name in members if name.name == MANIFEST_FILE}
    directories -= {directory / SECOND_STAGE for directory in directories}
    if len(directories) > 1:
        raise BundleError(f"{path}: holds {len(directories)} bundles; expected one")
    return {
        str(name.relative_to(directory)): member
        for directory in directories
        for name, member in members.items()
        if name.parent in (directory, directory / SECOND_STAGE)
    }


def _read_stages(path: Path, sizes: dict[str, int], read_file: Callable[[str], bytes]) -> Bundle:
    """Read a bundle with its embedded stage, so that replacing `path` cannot separate them."""
    bundle = _read_bundle(path, sizes, read_file)
    reference = bundle.manifest.second_stage
    prefix = f"{SECOND_STAGE}/"
    stage_sizes = {
        name.removeprefix(prefix): size for name, size in sizes.items() if name.startswith(prefix)
    }
    if reference is None or (not stage_sizes and reference.name in STARTER_NAMES):
        return bundle
    stage = _read_bundle(path / SECOND_STAGE, stage_sizes, lambda name: read_file(prefix + name))
    bundle = replace(bundle, embedded_stage=stage)
    _ = bundle.second_stage  # verifies its hash and its classes
    return bundle


def _read_bundle(path: Path, sizes: dict[str, int], read_file: Callable[[str], bytes]) -> Bundle:
    if MANIFEST_FILE not in sizes:
        raise BundleError(f"{path}: not a bundle: it has no {MANIFEST_FILE}")
    if sum(sizes.values()) > MAX_BUNDLE_BYTES:
        raise BundleError(f"{path}: larger than {MAX_BUNDLE_BYTES // 10**9} GB unpacked")
    if sizes[MANIFEST_FILE] > MAX_MANIFEST_BYTES:
        raise BundleError(
            f"{path}: {MANIFEST_FILE} is larger than {MAX_MANIFEST_BYTES // 10**6} MB"
        )
    manifest_bytes = read_file(MANIFEST_FILE)
    manifest = _parse_manifest(path, manifest_bytes)
    files = {}
    for name, expected_sha256 in manifest.files.items():
        if name not in sizes:
            raise BundleError(f"{path}: {name} is missing; copy the bundle again")
        files[name] = read_file(name)
        if hashlib.sha256(files[name]).hexdigest() != expected_sha256.lower():
            raise BundleError(
                f"{path}: the SHA-256 hash of {name} is not the manifest's; copy the bundle again"
            )
    return Bundle(path, manifest, manifest_bytes, files)


def _parse_manifest(path: Path, manifest_bytes: bytes) -> Manifest:
    try:
        fields = json.loads(manifest_bytes)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path}: {MANIFEST_FILE} is not valid JSON ({error})") from error
    if not isinstance(fields, dict):
        raise BundleError(
            f"{path}: {MANIFEST_FILE} holds a {type(fields).__name__}; expected an object"
        )
    try:
        fields = migrate_manifest(fields)
        fields["name"] = fields.get("name") or derive_bundle_name(path)
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise BundleError(f"{path}: {MANIFEST_FILE}: {format_validation_error(error)}") from error
    except ValueError as error:
        raise BundleError(f"{path}: {MANIFEST_FILE}: {error}") from error
