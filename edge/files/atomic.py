"""File replacement that survives a crash or a power cut."""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_SUFFIX_LENGTH = 16


def write_atomically(path: Path, content: str | bytes, mode: int | None = None) -> None:
    """Replace the file at `path` with `content`. Text is encoded as UTF-8."""
    if isinstance(content, str):
        content = content.encode("utf-8", errors="backslashreplace")
    with replace_atomically(path, mode) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def replace_atomically(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block raises no exception.

    A symbolic link is followed. An existing file keeps its owner and group where the caller may
    set them, and without `mode` its permission bits. A pipe or a device, such as /dev/stdout,
    cannot be replaced, so `path` itself is yielded.
    """
    if path.is_fifo() or path.is_char_device():
        yield path
        return
    target_path = path.resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    suffix = target_path.suffix[:MAX_SUFFIX_LENGTH]  # some writers choose the format by it
    temporary_path = target_path.with_name(f".partial-{secrets.token_hex(4)}{suffix}")
    old_status = target_path.stat() if target_path.exists() else None
    if mode is None and old_status:
        mode = stat.S_IMODE(old_status.st_mode)
    try:
        temporary_path.touch(0o666 if mode is None else 0o600, exist_ok=False)
        yield temporary_path
        if old_status:
            with suppress(PermissionError):
                os.chown(temporary_path, -1, old_status.st_gid)
                os.chown(temporary_path, old_status.st_uid, -1)
        if mode is not None:
            with suppress(PermissionError):  # FAT has no permission bits
                temporary_path.chmod(mode)
        rename_durably(temporary_path, target_path)
    except OSError as error:
        if error.errno and str(error.filename) in ("None", str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def rename_durably(source: Path, destination: Path) -> None:
    """Flush the file or directory tree `source` to disk, rename it, and flush the rename."""
    for path in (*source.rglob("*"), source) if source.is_dir() else (source,):
        _flush_path(path)
    source.replace(destination)
    _flush_path(destination.parent)


def _flush_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
