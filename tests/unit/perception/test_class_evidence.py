"""From a network's outputs to evidence by class, and on to the evidence for one product."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.colour_model import load_colour_model

from edge.arrays import softmax
from edge.config import Product
from edge.control.events import ClassEvidence
from edge.control.product import TREATED, UNTREATED, apply_product
from edge.inference.model import Head
from edge.perception.band_weights import BandLayout
from edge.perception.cell_readers import MAX_SYMPTOM_COUNT, create_cell_reader
from edge.simulation.example import create_example_config

FUNGI = ["early_blight", "late_blight", "leaf_mold", "septoria_leaf_spot", "target_spot"]
CLASSES = ["healthy", *FUNGI, "bacterial_spot", "mosaic_virus", "spider_mites"]
MIN_CONFIDENCE = 0.6


@pytest.fixture(scope="module")
def classifier():
    model = load_colour_model("tomato")
    outputs = {"mask": ["foliage"], "scores": CLASSES}
    manifest = model.manifest.copy_with(classes=CLASSES, outputs=outputs)
    return replace(model, manifest=manifest, head=Head(np.array(1.0), np.array(MIN_CONFIDENCE)))


def read_event(model, outputs, scene_moves="left"):
    config = create_example_config({"scene_moves": scene_moves})
    reader = create_cell_reader(model)
    cells = reader.read_cells(outputs)
    layout = reader.select_layout(BandLayout.from_camera(config, config.cameras[0]), cells)
    return ClassEvidence(0, "left", 0, *reader.average_cells(cells, layout))


def create_uniform_outputs(shape=(12, 20), **probabilities):
    logits = np.log([probabilities.get(name, 1e-6) for name in CLASSES], dtype=np.float32)
    return {"mask": np.ones((*shape, 1), np.float32), "scores": np.tile(logits, (*shape, 1))}


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ({"early_blight": 0.45, "late_blight": 0.45, "healthy": 0.1}, [1, 0, 1, 0]),
        ({"early_blight": 0.5, "mosaic_virus": 0.5}, [1, 1, 0, 0]),
        (
            {"early_blight": 0.35, "leaf_mold": 0.3, "healthy": 0.2, "mosaic_virus": 0.15},
            [1, 1, 0, 0],
        ),
        ({"mosaic_virus": 0.9, "healthy": 0.1}, [1, 0, 0, 1]),
        ({"healthy": 0.9, "leaf_mold": 0.1}, [1, 0, 0, 0]),
    ],
)
def test_product_is_applied_to_summed_probability(classifier, probabilities, expected):
    event = read_event(classifier, create_uniform_outputs(**probabilities))
    frame = apply_product(event, Product())
    assert frame.evidence[0, 0] == pytest.approx(expected, abs=2e-3)
    assert frame.labels[0] == ("mosaic_virus" if expected[3] else None)


@given(st.integers(0, 999), st.sets(st.sampled_from(CLASSES[1:])))
def test_any_product_gets_the_decision_of_each_cell(classifier, seed, treats):
    scores = np.random.default_rng(seed).normal(0, 3, (10, 16, len(CLASSES))).astype(np.float32)
    event = read_event(classifier, {"mask": np.ones((10, 16, 1), np.float32), "scores": scores})
    evidence = apply_product(event, Product(treats=list(treats))).evidence
    for channel, names in ((TREATED, treats), (UNTREATED, set(CLASSES[1:]) - treats)):
        sums = softmax(scores) @ np.isin(CLASSES, list(names))
        chance = len(names) / len(CLASSES)
        margins = (sums - chance - (1 - chance) * MIN_CONFIDENCE).reshape(2, 5, 16)
        # Probabilities are stored in 8 bits, so a cell at the threshold may fall on either side.
        assert (evidence[..., channel] >= (margins > 0.015).mean(axis=1) - 1e-3).all()
        assert (evidence[..., channel] <= (margins > -0.015).mean(axis=1) + 1e-3).all()


def test_healthy_frame_has_no_symptoms(classifier):
    assert read_event(classifier, create_uniform_outputs(healthy=1)).symptoms is None


def test_fine_grid_is_sampled_without_losing_area(classifier):
    event = read_event(classifier, create_uniform_outputs((96, 150), leaf_mold=1))
    assert len(event.symptoms.records) <= MAX_SYMPTOM_COUNT + 40
    assert apply_product(event, Product()).evidence[..., TREATED] == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("crop", ["grape", "tomato"])
@pytest.mark.parametrize(
    ("scene_moves", "corner"),
    [
        ("left", np.s_[:20, 60:]),
        ("right", np.s_[:20, :20]),
        ("up", np.s_[30:, :40]),
        ("down", np.s_[:10, :40]),
    ],
)
def test_entering_disease_lies_ahead_in_first_band(crop, scene_moves, corner):
    plane = np.zeros((40, 80), np.float32)
    plane[corner] = 1
    outputs = {"mask": np.dstack([plane, plane]), "scores": np.dstack([1 - plane, plane])}
    event = read_event(load_colour_model(crop), outputs, scene_moves)
    evidence = apply_product(event, Product()).evidence
    expected = np.array([[0] * 15 + [1] * 5, [0] * 20])
    assert evidence[..., 0] == pytest.approx(expected, abs=1e-5)
    assert evidence[..., TREATED] == pytest.approx(expected, abs=2e-3)


def test_segmented_disease_is_untreated_for_another_product():
    event = read_event(load_colour_model(), {"mask": np.ones((40, 80, 2), np.float32)})
    frame = apply_product(event, Product(treats=[]))
    assert frame.evidence[0, 0] == pytest.approx([1, 0, 0, 1], abs=1e-5)
    assert frame.labels[0] == "downy_mildew"


def test_nan_output_is_never_read_as_gap():
    with pytest.raises(FloatingPointError):
        read_event(load_colour_model(), {"mask": np.full((96, 160, 2), np.nan)})
