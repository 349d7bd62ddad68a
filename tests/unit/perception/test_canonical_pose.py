from dataclasses import replace

import numpy as np
import pytest
from support.colour_model import load_colour_model

from edge.inference.backend import BlockingBackend
from edge.perception.tta import POSES, infer_with_tta


def count_distinct_outputs(canonical_pose, size_name):
    """Infer each symmetry of one image with a network whose output depends on the orientation."""
    model = load_colour_model()
    inputs = model.manifest.inputs.model_copy(update={"canonical_pose": canonical_pose})
    backend = BlockingBackend(lambda batch: {"mask": batch.cumsum(axis=1).cumsum(axis=2)})
    manifest = model.manifest.copy_with(inputs=inputs)
    model = replace(model, manifest=manifest, network=lambda _: backend)
    image_bgr = np.zeros((*getattr(inputs, size_name), 3), np.uint8)
    image_bgr[20:50, 60:80, 1] = 200
    outputs = set()
    for pose in POSES:
        mask = infer_with_tta(model, np.ascontiguousarray(pose.transform_grid(image_bgr)))["mask"]
        outputs.add(pose.restore_grid(mask).tobytes())
    return len(outputs)


@pytest.mark.parametrize(
    ("canonical_pose", "size_name", "is_invariant"),
    [(True, "photo", True), (False, "photo", False), (True, "frame", False)],
)
def test_canonical_pose_makes_only_photos_invariant(canonical_pose, size_name, is_invariant):
    assert (count_distinct_outputs(canonical_pose, size_name) == 1) == is_invariant
