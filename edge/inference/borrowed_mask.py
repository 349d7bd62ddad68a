"""Run a classifier that has no foliage mask on whole frames, with a starter's mask."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from edge.arrays import Array, Size
from edge.imaging.transforms import resize_antialiased
from edge.inference.backend import BlockingBackend, InferenceBackend, ModelOutputs

if TYPE_CHECKING:
    from edge.inference.model import Model

CELL_SIZE_PX = 32
TILES_ALONG_SHORT_SIDE = 2  # a tile is then about as large as a leaf near the camera


def borrow_foliage_mask(classifier: Model, starter: Model) -> Model:
    """Return `classifier` with the frame sizes and the `foliage` channel of `starter`."""
    frame_inputs = starter.manifest.inputs
    inputs = classifier.manifest.inputs.model_copy(
        update={"frame": frame_inputs.frame, "portrait_frame": frame_inputs.portrait_frame}
    )
    outputs = {**classifier.manifest.outputs, "mask": ["foliage"]}
    manifest = classifier.manifest.copy_with(inputs=inputs, outputs=outputs)
    return replace(
        classifier, manifest=manifest, network=_MaskedClassifier(classifier, starter).get_network
    )


@dataclass(frozen=True)
class _MaskedClassifier:
    classifier: Model
    starter: Model

    def get_network(self, size: Size) -> InferenceBackend:
        photo_size = self.classifier.manifest.inputs.photo
        self.classifier.network(photo_size)  # opened now, so that a fault is raised now
        if size == photo_size:
            return BlockingBackend(self._infer_photo)
        self.starter.network(size)
        return BlockingBackend(self._infer_frame)

    def _infer_photo(self, batch: Array) -> ModelOutputs:
        """The classifier was trained on whole photos, so all of a photo counts as leaf."""
        outputs = self.classifier.network(batch.shape[1:3]).run(batch[0])
        role = self._get_class_role()
        return {role: outputs[role][None], "mask": np.ones_like(outputs[role][None, ..., :1])}

    def _infer_frame(self, batch: Array) -> ModelOutputs:
        frame_bgr = batch[0]
        mask = self.starter.network(frame_bgr.shape[:2]).run(frame_bgr)["mask"]
        grid_size = (frame_bgr.shape[1] // CELL_SIZE_PX, frame_bgr.shape[0] // CELL_SIZE_PX)
        foliage = mask[..., self.starter.manifest.get_channel_index("foliage")]
        foliage = cv2.resize(foliage, grid_size, interpolation=cv2.INTER_AREA)
        values = self._classify_tiles(frame_bgr)
        rows, columns = (
            ((np.arange(cell_count) + 0.5) * value_count / cell_count).astype(int)
            for cell_count, value_count in zip(foliage.shape, values.shape[:2], strict=True)
        )
        cell_values = values[np.ix_(rows, columns)]
        return {self._get_class_role(): cell_values[None], "mask": foliage[None, ..., None]}

    def _classify_tiles(self, frame_bgr: Array) -> Array:
        """Classify each tile of the frame as a photo, and join the tiles' outputs in one grid."""
        photo_size = self.classifier.manifest.inputs.photo
        network = self.classifier.network(photo_size)
        tile_length = min(frame_bgr.shape[:2]) / TILES_ALONG_SHORT_SIDE
        row_count, column_count = (round(length / tile_length) for length in frame_bgr.shape[:2])
        output_rows = []
        for strip_bgr in np.array_split(frame_bgr, row_count):
            tiles = [
                resize_antialiased(tile, photo_size)
                for tile in np.array_split(strip_bgr, column_count, 1)
            ]
            output_rows.append(
                np.hstack([outputs[self._get_class_role()] for outputs in network.infer(tiles)])
            )
        return np.vstack(output_rows)

    def _get_class_role(self) -> str:
        return "features" if "features" in self.classifier.manifest.outputs else "scores"
