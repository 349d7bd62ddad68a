import cv2
import numpy as np
import pytest
import torch

from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_training.augmentation.synthetic_lesions import FOLIAGE, LESION, OTHER
from edge_training.data.samples import ABSENT, NO_LABEL, UNKNOWN, create_sample
from edge_training.data.teacher_masks import MaskTeacher, fill_labels
from edge_training.models.mobile import MobileSegmenter
from edge_training.recipe import Recipe, find_recipe
from edge_training.tasks import create_dataset

IMAGE_BGR = np.zeros((8, 8, 3), np.uint8)
TOMATO_TEACHER = {"model": "tomato-nano", "side": 192}


def create_masks(level):
    return np.full((8, 8, 4), level, np.uint8)


@pytest.mark.parametrize(
    ("layer", "expected_target", "expected_weight"),
    [(UNKNOWN, 200, 178), ((0, 0.35), 100, 178), (ABSENT, 0, 255)],
)
def test_teacher_supplies_only_the_missing_weight(layer, expected_target, expected_weight):
    sample = fill_labels(create_sample(IMAGE_BGR, [layer] * 4), create_masks(200), [FOLIAGE])
    assert (sample.target[..., FOLIAGE] == expected_target).all()
    assert (sample.weight[..., FOLIAGE] == expected_weight).all()


def test_other_channels_stay_unknown():
    sample = fill_labels(create_sample(IMAGE_BGR, [UNKNOWN] * 4), create_masks(200), [FOLIAGE])
    assert not sample.weight[..., OTHER].any()


def test_located_lesions_replace_the_image_label():
    diseased = create_sample(IMAGE_BGR, [UNKNOWN] * 4, LESION)
    sample = fill_labels(diseased, create_masks(200), [LESION])
    assert sample.label == NO_LABEL
    assert (sample.target[..., LESION] == 200).all()


def test_diseased_image_is_not_labelled_healthy_by_a_teacher_that_misses_it():
    diseased = create_sample(IMAGE_BGR, [UNKNOWN] * 4, LESION)
    sample = fill_labels(diseased, create_masks(10), [LESION])
    assert sample.label == LESION
    assert not sample.weight[..., LESION].any()


def test_second_dataset_reads_the_teachers_masks_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data_directory = tmp_path / "frames"
    data_directory.mkdir()
    cv2.imwrite(str(data_directory / "0.png"), SyntheticRow(RowLayout(2.0)).render_view(0)[0])
    recipe = Recipe(
        task="segmentation",
        crop="grape",
        batch=4,
        sides=[96],
        augment="plain",
        teacher={"model": "grape-nano", "side": 320},
        sets=[{"kind": "frames"}],
    )
    first_batch = create_dataset(recipe, data_directory).create_batch(0)
    forward = MobileSegmenter.forward
    input_shapes = []

    def record_forward(network, images):
        input_shapes.append(tuple(images.shape))
        return forward(network, images)

    monkeypatch.setattr(MobileSegmenter, "forward", record_forward)
    second_batch = create_dataset(recipe, data_directory).create_batch(0)
    assert first_batch.weight.median() == pytest.approx(0.7, abs=0.01)
    assert first_batch.target[:, FOLIAGE].mean() > 0.2
    assert torch.equal(second_batch.target, first_batch.target)
    assert not [shape for shape in input_shapes if shape[:2] == (1, 320)]


def test_classifier_teacher_labels_unlabelled_frames(drawn_sets, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    probability_by_class = {"healthy": 0.1, "leaf_mold": 0.9}

    def classify_frame(_, image_bgr):
        return np.ones(image_bgr.shape[:2], np.float32), probability_by_class

    monkeypatch.setattr(MaskTeacher, "classify_frame", classify_frame)
    recipe = Recipe(
        task="classification",
        crop="tomato",
        batch=4,
        sides=[64],
        teacher=TOMATO_TEACHER,
        sets=[{"kind": "leaves", "share": 1e-9}, {"kind": "frames", "classes": "healthy"}],
    )
    dataset = create_dataset(recipe, drawn_sets / "classes")
    assert dataset.create_batch(0).labels.tolist() == [dataset.classes.index("leaf_mold")] * 4


def test_classifier_teacher_gives_a_leaf_mask_and_a_distribution(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    teacher = MaskTeacher(find_recipe("tomato-nano").copy_with_overrides(teacher=TOMATO_TEACHER))
    image_bgr, mask = SyntheticRow(RowLayout(3.0, gaps=((0.5, 2.5),))).render_view(0)
    leaf, probability_by_class = teacher.classify_frame(image_bgr)
    assert leaf[mask > 0].mean() > leaf[mask == 0].mean() + 0.2
    assert sum(probability_by_class.values()) == pytest.approx(1, abs=0.02)
