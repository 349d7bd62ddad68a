"""Loads and saves the mask labels of one editing session, with undo and conflict detection."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from edge.arrays import Grid
from edge.datasets import label_files
from edge.datasets.image_identity import hash_file, read_image_identity
from edge.datasets.label_format import LabelFileError, serialize_label
from edge.datasets.label_masks import (
    Channel,
    ImageKind,
    LabelStatus,
    MaskLabel,
    normalize_bit_mask,
)
from edge.errors import EdgeError
from edge.files.atomic import write_atomically
from edge.files.locking import lock_directory
from edge.inference.model import Model
from edge.perception.segmentation.prelabelling import propose_label
from edge.perception.segmentation.region_marks import RegionMarks, read_region_marks
from edge.web.server import ConflictError

MAX_UNDO_STEPS = 100
MAX_IMAGES_WITH_HISTORY = 30
MAX_CACHED_PROPOSALS = 6

FileContent = bytes | None  # None where there is no label file


@dataclass(frozen=True)
class LabelState:
    label: MaskLabel
    revision: str  # changes whenever the label file or the image does
    is_saved: bool
    can_undo: bool
    can_redo: bool
    notice: str | None


@dataclass
class _History:
    label_path: Path
    revision: str  # the steps are valid only while this is the current revision
    undo_steps: deque[FileContent] = field(default_factory=lambda: deque(maxlen=MAX_UNDO_STEPS))
    redo_steps: deque[FileContent] = field(default_factory=deque)


class LabelStore:
    """Every change takes the `revision` that it is based on, and fails if that is outdated."""

    def __init__(self, model: Model, kind: ImageKind | None) -> None:
        self._model = model
        self._default_kind = kind
        self._initial_kinds: dict[Path, ImageKind] = {}  # what undoing every change returns to
        self._histories: OrderedDict[Path, _History] = OrderedDict()
        self._model_lock = threading.Lock()
        self._propose_cached = lru_cache(MAX_CACHED_PROPOSALS)(self._run_model)

    def load_label(self, image_path: Path) -> LabelState:
        """Return the stored label, or else the model's proposal."""
        label_path = label_files.find_label_path(image_path)
        revision = _compute_revision(image_path, label_path)
        label = None
        notice = None
        try:
            if label_path and label_files.read_header(label_path).version == 1:
                label = self._get_proposal(image_path, "leaf", read_region_marks(label_path))
                notice = "These marks are from edge 0.2.0. Accept them to store them as masks."
            elif label_path:
                label = label_files.read_mask_label(image_path, label_path)
        except LabelFileError as error:
            notice = f"{error}. This is the model's mask; saving keeps that file as a backup."
        history = self._get_history(image_path, revision)
        initial_kind = self._initial_kinds.get(image_path, self._default_kind)
        return LabelState(
            label=label or self._get_proposal(image_path, initial_kind),
            revision=revision,
            is_saved=label is not None,
            can_undo=bool(history and history.undo_steps),
            can_redo=bool(history and history.redo_steps),
            notice=notice,
        )

    def save_label(
        self,
        image_path: Path,
        revision: str,
        kind: ImageKind,
        status: LabelStatus,
        bit_mask: Grid,
        labelled_channels: tuple[Channel, ...],
    ) -> LabelState:
        with self._lock_revision(image_path, revision):
            current = self.load_label(image_path).label
            model_figures = current.model_figures
            if kind != current.kind:
                model_figures += self._get_proposal(image_path, kind).model_figures
            label = MaskLabel(
                kind=kind,
                status=status,
                bit_mask=normalize_bit_mask(bit_mask, kind),
                labelled_channels=labelled_channels,
                model_figures=tuple(dict.fromkeys(model_figures)),
            )
            self._write_label(image_path, revision, label)
            return self.load_label(image_path)

    def reset_label(self, image_path: Path, revision: str, kind: ImageKind) -> LabelState:
        """Replace the label with the model's proposal, and make `kind` the default."""
        with self._lock_revision(image_path, revision):
            previous_kind = self.load_label(image_path).label.kind
            if kind != previous_kind:
                self._initial_kinds.setdefault(image_path, previous_kind)
                self._default_kind = "canopy" if kind == "canopy" else "leaf"
            self._write_label(image_path, revision, self._get_proposal(image_path, kind))
            return self.load_label(image_path)

    def restore_label(self, image_path: Path, revision: str, redo: bool) -> LabelState:
        """Undo the image's last change or, with `redo`, its last undo."""
        with self._lock_revision(image_path, revision):
            if history := self._get_history(image_path, revision):
                source = history.redo_steps if redo else history.undo_steps
                destination = history.undo_steps if redo else history.redo_steps
                if source:
                    destination.append(_replace_file(image_path, history, source[-1]))
                    source.pop()
            return self.load_label(image_path)

    def _write_label(self, image_path: Path, revision: str, label: MaskLabel) -> None:
        label_path = label_files.find_label_path(image_path)
        if label_path and not _is_mask_label(image_path, label_path):
            backup_path = label_files.find_unused_path(label_path.with_suffix(".json.backup"))
            write_atomically(backup_path, label_path.read_bytes())
        default_path = label_files.get_default_label_path(image_path)
        label_path = label_path or label_files.find_unused_path(default_path)
        history = self._get_history(image_path, revision) or _History(label_path, revision)
        history.label_path = label_path
        content = serialize_label(label, read_image_identity(image_path))
        history.undo_steps.append(_replace_file(image_path, history, content))
        history.redo_steps.clear()
        self._histories[image_path] = history
        self._histories.move_to_end(image_path)
        if len(self._histories) > MAX_IMAGES_WITH_HISTORY:
            self._histories.popitem(last=False)

    def _get_history(self, image_path: Path, revision: str) -> _History | None:
        history = self._histories.get(image_path)
        return history if history and history.revision == revision else None

    @contextmanager
    def _lock_revision(self, image_path: Path, revision: str) -> Iterator[None]:
        with lock_directory(image_path.parent):
            if revision != _compute_revision(image_path, label_files.find_label_path(image_path)):
                raise ConflictError(f"{image_path.name} was changed in another tab or program")
            yield

    def _get_proposal(
        self, image_path: Path, kind: ImageKind | None, marks: RegionMarks | None = None
    ) -> MaskLabel:
        with self._model_lock:
            if marks:
                return propose_label(self._model, image_path, kind, marks)
            return self._propose_cached(image_path, hash_file(image_path), kind)

    def _run_model(self, image_path: Path, _file_sha256: str, kind: ImageKind | None) -> MaskLabel:
        return propose_label(self._model, image_path, kind)


def _replace_file(image_path: Path, history: _History, content: FileContent) -> FileContent:
    """Write or delete the label file, and return its previous content."""
    previous_content = history.label_path.read_bytes() if history.label_path.exists() else None
    if content is None:
        history.label_path.unlink(missing_ok=True)
    else:
        write_atomically(history.label_path, content)
    history.revision = _compute_revision(image_path, history.label_path if content else None)
    return previous_content


def _compute_revision(image_path: Path, label_path: Path | None) -> str:
    label_content = label_path.read_bytes() if label_path else b""
    return hashlib.sha256(hash_file(image_path).encode() + label_content).hexdigest()


def _is_mask_label(image_path: Path, label_path: Path) -> bool:
    try:
        label_files.read_mask_label(image_path, label_path)
    except EdgeError:
        return False
    return True
