import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edge.files.atomic import rename_durably, replace_atomically, write_atomically


@pytest.fixture
def path(tmp_path):
    existing_path = tmp_path / "state.json"
    existing_path.write_text("old")
    return existing_path


@pytest.fixture
def system_calls(monkeypatch):
    """Return a list that receives the path of each fsync, and "rename" for each rename."""
    calls = []
    replace = Path.replace
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(Path(f"/proc/self/fd/{fd}").resolve()))
    monkeypatch.setattr(Path, "replace", lambda *paths: calls.append("rename") or replace(*paths))
    return calls


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("content", "expected"),
    [("é\r\n", b"\xc3\xa9\r\n"), (b"\x00\xff", b"\x00\xff"), ("\udce9", b"\\udce9"), ("", b"")],
)
def test_write_replaces_the_content(path, content, expected):
    write_atomically(path, content)
    assert path.read_bytes() == expected
    assert list(path.parent.iterdir()) == [path]


def test_write_creates_parent_directories(tmp_path):
    write_atomically(tmp_path / "a/b/c", "new")
    assert (tmp_path / "a/b/c").read_text() == "new"


def test_write_accepts_the_longest_file_name(tmp_path):
    path = tmp_path / f"a.{'b' * 253}"
    write_atomically(path, "new")
    assert path.read_text() == "new"


def test_write_follows_a_symbolic_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert path.read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_write_keeps_the_mode(path, mode):
    path.chmod(mode)
    write_atomically(path, "new")
    assert get_mode(path) == mode
    assert path.read_text() == "new"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_write_by_root_keeps_the_owner_and_group(path):
    os.chown(path, 1234, 5678)
    write_atomically(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("mode", [None, 0o600])
def test_private_content_is_never_readable_by_others(path, mode):
    path.chmod(0o600 if mode is None else 0o644)
    with replace_atomically(path, mode) as temporary_path:
        assert get_mode(temporary_path) == 0o600
    assert get_mode(path) == 0o600


def test_exception_leaves_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_full_disk_leaves_the_old_file_and_names_it(path, monkeypatch):
    def fail_fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match=r"No space left.*state\.json"):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_error_names_the_destination(tmp_path):
    with pytest.raises(IsADirectoryError) as caught:
        write_atomically(tmp_path, "new")
    assert caught.value.filename == str(tmp_path)


def test_write_to_a_pipe_does_not_replace_it(tmp_path):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe_path, "new")
        assert reader.read() == b"new"
    assert pipe_path.is_fifo()


def test_write_flushes_the_file_then_renames_then_flushes_the_directory(path, system_calls):
    with replace_atomically(path) as temporary_path:
        assert temporary_path.suffix == ".json"
    assert system_calls == [temporary_path, "rename", path.parent]


def test_rename_flushes_a_whole_tree_first(tmp_path, system_calls):
    source = tmp_path / "source"
    (source / "a").mkdir(parents=True)
    (source / "a/b").touch()
    rename_durably(source, tmp_path / "destination")
    assert set(system_calls[:3]) == {source, source / "a", source / "a/b"}
    assert system_calls[3:] == ["rename", tmp_path]


def test_concurrent_writers_never_expose_a_partial_file(path):
    contents = [letter * 100_000 for letter in "abcd"] * 3

    def write_and_read(content):
        write_atomically(path, content)
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents)) <= set(contents)
