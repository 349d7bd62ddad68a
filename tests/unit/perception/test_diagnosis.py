from dataclasses import replace

import numpy as np
import pytest
from support.colour_bundles import COLOURS_BGR, write_classifier
from support.synthetic_leaves import draw_striped_leaf
from support.synthetic_sheets import arrange_cells, draw_cell
from support.tiny_bundles import draw_frame

import edge
from edge.inference.backend import BlockingBackend
from edge.inference.model import Head
from edge.perception.classification.classify import diagnose_leaf

CLASSES = ["healthy", "early_blight", "late_blight", "mosaic_virus"]


@pytest.fixture(scope="module")
def create_model():
    """A classifier that gives green cells to `healthy`, and yellow ones fixed probabilities."""
    starter = edge.load("tomato-nano")
    outputs = {"mask": ["foliage"], "scores": CLASSES}
    manifest = starter.manifest.copy_with(
        classes=CLASSES, outputs=outputs, default_treats=CLASSES[1:3]
    )
    head = Head(temperature=np.float32(1), unsure_below=np.float32(0.6))

    def create_model(yellow_probabilities):
        def infer_outputs(images):
            blue, green, red = np.moveaxis(images[0, ::4, ::4].astype(np.float32), -1, 0)
            is_foliage = blue < 0.6 * np.maximum(green, red)
            is_yellow = (red > 0.8 * green)[..., None]
            scores = np.log(np.where(is_yellow, yellow_probabilities, [0.97, 0.01, 0.01, 0.01]))
            return {"mask": np.float32(is_foliage)[None, ..., None], "scores": scores[None]}

        return replace(
            starter, manifest=manifest, head=head, network=lambda _: BlockingBackend(infer_outputs)
        )

    return create_model


def test_leaf_is_treatable_while_its_disease_is_uncertain(create_model):
    [result] = edge.diagnose(draw_striped_leaf(1), bundle=create_model([0.02, 0.5, 0.45, 0.03]))
    assert (result.status, result.diseased, result.treatable) == ("unsure", True, True)
    expected_steps = {"foliage": 1, "diseased": 0.98, "treatable": 0.95, "disease": 0.5}
    assert result.steps == pytest.approx(expected_steps, abs=0.01)
    assert list(result.top_classes) == ["early_blight", "late_blight", "mosaic_virus"]
    assert sum(result.probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("lesion_fraction", "treats", "expected"),
    [
        (0, None, (False, False)),
        (1, None, (True, None)),
        (1, ["Late blight"], (True, False)),
        (1, ["early_blight", "mosaic_virus"], (True, True)),
    ],
)
def test_steps_follow_what_the_product_treats(create_model, lesion_fraction, treats, expected):
    model = create_model([0.01, 0.5, 0.01, 0.48])
    [result] = edge.diagnose(draw_striped_leaf(lesion_fraction), bundle=model, treats=treats)
    assert (result.diseased, result.treatable) == expected


def test_typo_in_treats_is_named(create_model):
    with pytest.raises(edge.EdgeError, match=r"'late_blite'.*its diseases are early_blight"):
        edge.diagnose(draw_striped_leaf(0), bundle=create_model([0.25] * 4), treats="late_blite")


@pytest.mark.parametrize("is_on_card", [True, False])
def test_several_leaves_keep_one_row_and_are_listed(create_model, is_on_card):
    image_bgr = arrange_cells([draw_cell(pct) for pct in (0, 100, 0, 0)], 2)
    if not is_on_card:
        texture = np.random.default_rng(0).integers(90, 230, image_bgr.shape[:2], np.uint8)
        is_background = (image_bgr == 235).all(axis=-1)
        image_bgr[is_background] = texture[is_background, None]
    [result] = edge.diagnose(image_bgr, bundle=create_model([0.01, 0.01, 0.97, 0.01]))
    labels = [leaf["label"] for leaf in result.to_dict()["leaves"]]
    assert labels == ["healthy", "late_blight", "healthy", "healthy"]
    assert (result.label, result.status) == ("healthy", "unsure")
    assert result.message == "1 of its 4 leaves look diseased"


def test_heat_map_is_red_on_lesions_alone(create_model):
    [result] = edge.diagnose(draw_striped_leaf(0.4), bundle=create_model([0.01, 0.01, 0.97, 0.01]))
    overlay_rgb = np.asarray(result.plot()).astype(int)
    red_excess = overlay_rgb[..., 0] - overlay_rgb[..., 1]
    assert red_excess[190:250, 200:440].min() > 60
    assert red_excess[340:440, 200:440].max() < 0
    assert overlay_rgb[560, 560].tolist() == [235, 235, 235]


@pytest.mark.parametrize(
    ("diseased_above", "healthy_probability", "expected"),
    [(1, 0.4, "healthy"), (0.5, 0.4, "early_blight"), (0.5, 0.55, "healthy")],
)
def test_sum_of_diseases_overrules_a_healthy_label(
    create_model, diseased_above, healthy_probability, expected
):
    diseases = (1 - healthy_probability) * np.array([0.5, 0.3, 0.2])
    model = create_model([healthy_probability, *diseases])
    manifest = model.manifest.copy_with(thresholds={"diseased_above": diseased_above})
    model = replace(model, head=model.head.bind_manifest(manifest))
    [result] = edge.diagnose(draw_striped_leaf(1), bundle=model)
    assert (result.label, result.status) == (expected, "unsure")
    assert result.confidence == pytest.approx(result.probabilities[expected], abs=0.001)


def test_heat_map_marks_the_lesion_when_every_cell_is_diseased(tmp_path):
    model = edge.load(write_classifier(tmp_path))
    head = replace(model.head, bias=model.head.bias + np.float32([50, 0, 0]))  # always blight
    image_bgr = draw_frame(COLOURS_BGR["healthy"], (96, 96))
    image_bgr[16:48, 48:80] = draw_frame(COLOURS_BGR["blight"], (32, 32))
    [prediction] = diagnose_leaf(replace(model, head=head), image_bgr)
    is_lesion = np.zeros((6, 6), bool)
    is_lesion[1:3, 3:5] = True
    assert prediction.heat_map[is_lesion].min() > 0.8
    assert prediction.heat_map[~is_lesion].max() < 0.2
