"""Replace the bundle that a daemon watches, and keep the replaced ones for a rollback."""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from edge.bundle.manifest import MANIFEST_FILE, SECOND_STAGE
from edge.bundle.reader import Bundle, BundleError, open_bundle
from edge.bundle.writer import serialize_zip, write_directory
from edge.errors import EdgeError
from edge.files.atomic import rename_durably, write_atomically

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class BundleSlot:
    """The bundle at `path`, and a stack of its predecessors. No predecessor is ever deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history_directory = path.with_name(f"{path.name}.history")

    def install(self, bundle: Bundle, predecessor: Bundle | None) -> None:
        """Push `predecessor` on the stack, and then put `bundle` at `path` atomically."""
        if predecessor:
            stack = self._list_stack()
            number = int(stack[-1].stem) + 1 if stack else 1
            self._archive_bundle(predecessor, f"{number:06d}.zip")
        self._replace_bundle(bundle)

    def open_predecessor(self) -> Bundle:
        if not (stack := self._list_stack()):
            raise EdgeError(f"{self.path}: `edge deploy` has replaced no bundle to go back to")
        return open_bundle(stack[-1])

    def roll_back(self, predecessor: Bundle) -> None:
        """Install `predecessor`, from `open_predecessor`, and pop it from the stack."""
        with suppress(BundleError):  # a damaged bundle is a reason to roll back
            current = open_bundle(self.path)
            self._archive_bundle(current, f"rolled-back-{current.sha256[:12]}.zip")
        self._replace_bundle(predecessor)
        predecessor.path.unlink()

    def _list_stack(self) -> list[Path]:
        return sorted(self.history_directory.glob(f"{'[0-9]' * 6}.zip"))

    def _archive_bundle(self, bundle: Bundle, name: str) -> None:
        write_atomically(self.history_directory / name, serialize_zip(bundle.get_stored_files()))

    def _replace_bundle(self, bundle: Bundle) -> None:
        if not self.path.is_dir():
            write_atomically(self.path, serialize_zip(bundle.get_stored_files()))
            return
        directory = self.path.resolve()
        # Files that the manifest does not list, such as notes, stay in the directory.
        replaced_names = set()
        with suppress(BundleError):
            replaced_names = {*open_bundle(directory).files, MANIFEST_FILE, SECOND_STAGE}
        if not (directory / MANIFEST_FILE).exists() and any(directory.iterdir()):
            raise EdgeError(
                f"{self.path}: is a directory with no {MANIFEST_FILE}, so it is not replaced"
            )
        with tempfile.TemporaryDirectory(
            prefix=".edge-deploy-", dir=directory.parent
        ) as temporary_directory:
            staging_path = Path(temporary_directory, "staging")
            shutil.copytree(
                directory,
                staging_path,
                ignore=lambda parent, _: replaced_names if Path(parent) == directory else (),
            )
            write_directory(staging_path, bundle.get_stored_files())
            flushed_path = Path(temporary_directory, "flushed")
            rename_durably(staging_path, flushed_path)
            _swap_paths(flushed_path, directory)


def _swap_paths(first: Path, second: Path) -> None:
    """Swap two directories in one step, so that a power cut never leaves `second` missing."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), str(second))
