from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.colour_model import get_colour_bundle, load_colour_model
from support.tiny_bundles import copy_bundle

from edge.bundle.reader import open_bundle
from edge.config import Inference, Product
from edge.control.events import SecondStageVerdict
from edge.control.product import EXAMINED_WEIGHT, TOTAL_WEIGHT, TREATED, apply_product
from edge.daemon.shared_bundle import SharedBundle
from edge.imaging.transforms import resize_antialiased
from edge.inference.backend import BlockingBackend
from edge.perception.cell_readers import UNCERTAIN_SUSPICION, FrameMaps, create_cell_reader
from edge.perception.refinement import Refiner, load_second_stage, run_both_stages
from edge.simulation.example import create_example_config

GREEN_BGR = (30, 130, 50)
YELLOW_BGR = (40, 170, 185)
HEIGHT = 540
WIDTH = 960  # pixels in 1 m of row
ORIENTATIONS = {
    "left": np.copy,
    "right": lambda image: cv2.flip(image, 1),
    "up": cv2.transpose,
    "down": lambda image: cv2.flip(cv2.transpose(image), 0),
}


def draw_view(*lesions_m, rear_m=0.0, radius_px=40, colour_bgr=GREEN_BGR):
    """Draw foliage with a lesion in the top band at each position of `lesions_m`."""
    image_bgr = np.full((HEIGHT, WIDTH, 3), colour_bgr, np.uint8)
    for at_m in lesions_m:
        cv2.circle(image_bgr, (round((at_m - rear_m) * WIDTH), 130), radius_px, YELLOW_BGR, -1)
    return image_bgr


def compute_maps(model, image_bgr):
    size = model.manifest.inputs.get_frame_input_size(image_bgr.shape)
    reader = create_cell_reader(model)
    return reader.compute_maps(
        reader.read_cells(model.network(size).run(resize_antialiased(image_bgr, size)))
    )


def create_refiner(model, scene_moves="left"):
    config = create_example_config({"scene_moves": scene_moves})
    return Refiner(model, config, config.cameras[0])


def get_treated_areas(refinement):
    verdict = SecondStageVerdict(0, "left", 0, refinement.canopy, refinement.symptoms)
    return apply_product(verdict, Product()).evidence[..., TREATED]


def scale_lesions(model, factor):
    """Return the segmenter `model` with its lesion probabilities multiplied by `factor`."""

    def infer_batch(images):
        return {"mask": model.network(images.shape[1:3]).run(images[0])["mask"][None] * scales}

    scales = np.float32([1, factor])
    return replace(model, network=lambda _: BlockingBackend(infer_batch))


@pytest.mark.parametrize("crop", ["grape", "tomato"])
@pytest.mark.parametrize("scene_moves", ORIENTATIONS)
def test_verdict_locates_lesion_and_examines_it_once(crop, scene_moves):
    model = load_colour_model(crop)
    refiner = create_refiner(model, scene_moves)
    refinements = []
    for rear_m in (0, 0.2, 0.4):
        image_bgr = ORIENTATIONS[scene_moves](draw_view(0.775, rear_m=rear_m))
        refinements.append(refiner.refine_view(image_bgr, compute_maps(model, image_bgr), rear_m))
    assert refinements[1:] == [None, None]
    areas = get_treated_areas(refinements[0])
    assert np.unravel_index(areas.argmax(), areas.shape) == (0, 15)
    assert areas.mean() == pytest.approx(np.pi * 40**2 / (HEIGHT * WIDTH), rel=0.25)
    weights = refinements[0].canopy[0, 15]
    assert weights[EXAMINED_WEIGHT] == pytest.approx(weights[TOTAL_WEIGHT], rel=0.02)


def test_overlapping_crops_count_each_lesion_once():
    model = load_colour_model()
    image_bgr = draw_view(*np.arange(0.1, 0.95, 0.1))
    maps = compute_maps(model, image_bgr)
    refiner = create_refiner(model)
    refinements = list(iter(lambda: refiner.refine_view(image_bgr, maps, 0), None))
    total_area = sum(map(get_treated_areas, refinements)).mean()
    assert 3 < len(refinements) < 7
    assert total_area == pytest.approx(9 * np.pi * 40**2 / (HEIGHT * WIDTH), rel=0.1)


def test_batch_takes_several_regions():
    model = load_colour_model()
    image_bgr = draw_view(0.15, 0.85)
    maps = compute_maps(model, image_bgr)
    refinement = create_refiner(model).refine_view(image_bgr, maps, 0, max_crop_count=4)
    assert refinement.crop_count == 2


def test_region_that_the_nozzles_reach_first_is_left_out():
    model = load_colour_model()
    image_bgr = draw_view(0.2)
    maps = compute_maps(model, image_bgr)
    assert create_refiner(model).refine_view(image_bgr, maps, 0, earliest_m=0.3) is None


def test_crop_without_leaf_replaces_nothing():
    model = load_colour_model()
    maps = compute_maps(model, draw_view(0.5))
    refinement = create_refiner(model).refine_view(draw_view(colour_bgr=(200, 90, 90)), maps, 0)
    assert not refinement.canopy[..., EXAMINED_WEIGHT].any()


@pytest.mark.parametrize(("parent_sha256", "is_found"), [(None, False), ("ab" * 32, True)])
def test_adapted_classifier_examines_unsuspected_foliage(parent_sha256, is_found):
    model = load_colour_model("tomato")
    second_stage = replace(model, manifest=model.manifest.copy_with(parent_sha256=parent_sha256))
    maps = compute_maps(model, draw_view())
    refinement = create_refiner(second_stage).refine_view(draw_view(colour_bgr=YELLOW_BGR), maps, 0)
    assert (refinement is not None and get_treated_areas(refinement).max() > 0.5) == is_found


def test_both_stages_find_spot_under_the_first_threshold():
    second_stage = load_colour_model()
    first_stage = scale_lesions(second_stage, 0.04)
    image_bgr = draw_view(0.5, radius_px=9)
    assert not compute_maps(first_stage, image_bgr).symptoms.any()
    symptoms = run_both_stages(first_stage, second_stage, image_bgr).symptoms
    centre = np.argwhere(symptoms > 0.5).mean(axis=0) / symptoms.shape
    assert centre == pytest.approx([130 / HEIGHT, 0.5], abs=0.01)


@pytest.mark.parametrize("spot_count", [1, 9])
def test_one_mosaic_examines_faint_spots_across_the_frame(spot_count):
    second_stage = load_colour_model()
    image_bgr = draw_view()
    centres = [(60 + 105 * index, 70 + 200 * (index % 3)) for index in range(spot_count)]
    for centre in centres:
        cv2.circle(image_bgr, centre, 9, YELLOW_BGR, -1)
    first_stage = scale_lesions(second_stage, 0.04)
    maps = run_both_stages(first_stage, second_stage, image_bgr, max_crop_count=1)
    symptoms = cv2.resize(maps.symptoms, (WIDTH, HEIGHT))
    assert all(symptoms[y, x] > 0.5 for x, y in centres)
    assert symptoms.sum() == pytest.approx(spot_count * np.pi * 9**2, rel=0.25)


def draw_speckles():
    """Draw one-cell symptoms over a ninth of the foliage."""
    image_bgr = draw_view()
    is_speckle = np.outer(np.arange(HEIGHT) // 17 % 3 == 0, np.arange(WIDTH) // 17 % 3 == 0)
    image_bgr[is_speckle] = YELLOW_BGR
    return image_bgr


@pytest.mark.parametrize(
    ("first_symptoms", "first_suspicion", "image_bgr", "is_found"),
    [
        (0, UNCERTAIN_SUSPICION, draw_view(colour_bgr=YELLOW_BGR), True),
        (0, UNCERTAIN_SUSPICION, draw_speckles(), False),
        (1, 1, draw_speckles(), True),
    ],
    ids=["whole leaves", "isolated cells", "isolated cells that both stages find"],
)
def test_classifier_symptom_needs_support(first_symptoms, first_suspicion, image_bgr, is_found):
    ones = np.ones((10, 16), np.float32)
    maps = FrameMaps(ones, first_symptoms * ones, first_suspicion * ones, np.uint8(0 * ones))
    refinement = create_refiner(load_colour_model("tomato")).refine_view(image_bgr, maps, 0)
    assert get_treated_areas(refinement).any() == is_found


def test_classifier_does_not_overrule_certain_health():
    model = load_colour_model("tomato")
    maps = compute_maps(model, draw_view(0.5))
    refinement = create_refiner(model).refine_view(draw_view(colour_bgr=YELLOW_BGR), maps, 0)
    assert get_treated_areas(refinement).mean() == pytest.approx(maps.symptoms.mean(), rel=0.25)


@pytest.mark.parametrize(("radius_px", "expected_pct"), [(9, 0), (40, 19.4)])
def test_finding_gives_severity_of_the_worst_cell(radius_px, expected_pct):
    model = load_colour_model()
    image_bgr = draw_view(0.55, radius_px=radius_px)
    refinement = create_refiner(model).refine_view(image_bgr, compute_maps(model, image_bgr), 0)
    severity_pct = refinement.finding.severity_pct if refinement.finding else 0
    assert severity_pct == pytest.approx(expected_pct, rel=0.1)


def test_both_stages_clear_false_lesion():
    first_stage = load_colour_model()
    maps = run_both_stages(first_stage, scale_lesions(first_stage, 0), draw_view(0.3, 0.8))
    assert not maps.symptoms.any()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_config_key_turns_second_stage_off(tmp_path, is_enabled):
    path = copy_bundle(get_colour_bundle(), tmp_path / "two", second_stage=get_colour_bundle())
    bundle = SharedBundle(
        create_example_config(bundle=path, inference={"second_stage": is_enabled})
    )
    assert bundle.second_stage_name == ("colour" if is_enabled else None)
    assert (bundle.create_second_stage() is not None) == is_enabled


def test_second_stage_takes_default_treats_from_the_first(tmp_path):
    stage = get_colour_bundle("tomato")
    path = copy_bundle(stage, tmp_path / "two", second_stage=stage, default_treats=[])
    assert load_second_stage(open_bundle(path), Inference()).manifest.default_treats == []
