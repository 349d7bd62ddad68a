import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support.mask_labels import write_label

import edge
from edge.bundle.reader import open_bundle
from edge.errors import EdgeError
from edge.evaluation.measure import measure_model
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import read_head
from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_calibration.few_shot.class_statistics import read_class_statistics
from edge_calibration.few_shot.heads import predict_labels
from edge_calibration.few_shot.holdout import read_holdout
from edge_export.postprocessing import fit_model
from edge_training import loop
from edge_training.default_recipes import create_fine_tuning_recipe
from edge_training.export_sources import load_run, load_run_source
from edge_training.models.export_wrapper import ExportWrapper
from edge_training.models.loading import load_trained_network
from edge_training.tasks import create_dataset
from edge_training.validation import wrap_network

GRAPE = Path("grape-nano")
TOMATO = Path("tomato-nano")


def create_recipe(data_directory, start, **overrides):
    recipe = create_fine_tuning_recipe(data_directory, start, load_trained_network(start))
    teacher = recipe.teacher and recipe.teacher.model_copy(update={"side": 96})
    return recipe.copy_with_overrides(sides=[96], teacher=teacher, **overrides)


@pytest.fixture
def labelled_site(tmp_path):
    """Three frames whose foliage alone is labelled, and one without a label."""
    directory = tmp_path / "site"
    directory.mkdir()
    row = SyntheticRow(RowLayout(3.0, gaps=((1.0, 1.6),)))
    for index in range(4):
        image_bgr, mask = row.render_view(0.5 * index)
        cv2.imwrite(str(directory / f"{index}.png"), image_bgr)
        if index:
            write_label(directory / f"{index}.png", {"foliage": mask > 0}, kind="canopy")
    return directory


def test_starter_is_restored_with_its_own_outputs():
    image = resize_antialiased(
        SyntheticRow(RowLayout(2.0, mildew=((0, 1),)), 5).render_view(0)[0], (320, 320)
    )
    network = ExportWrapper(load_trained_network(GRAPE).network).eval()
    expected = edge.load(GRAPE, precision="fp32").network((320, 320)).run(image)["mask"]
    with torch.no_grad():
        mask = network(torch.from_numpy(image[None]))["mask"][0].numpy()
    assert np.abs(mask - expected).mean() < 0.002


def test_unlabelled_channels_carry_no_weight(labelled_site):
    recipe = create_recipe(labelled_site, GRAPE, sets=[{"kind": "labelled"}])
    batch = create_dataset(recipe, labelled_site).create_batch(0)
    foliage_weight, _, lesion_weight, _ = batch.weight.median(0).values.mean((1, 2))
    assert foliage_weight > 0.5
    assert lesion_weight == 0


@pytest.mark.parametrize("start", [TOMATO, Path("tomato-large")], ids=str)
def test_fine_tuning_adds_a_class_and_keeps_the_parents(drawn_sets, tmp_path, start):
    data_directory = shutil.copytree(drawn_sets / "classes/train", tmp_path / "data")
    (data_directory / "healthy").rename(data_directory / "Healthy")
    parent = load_trained_network(start)
    recipe = create_recipe(data_directory, start, steps=1, batch=4)
    loop.train(recipe, data_directory, tmp_path / "run", save_figures=False)
    settings, network = load_run(tmp_path / "run")
    assert settings.classes == sorted([*parent.classes, "spotted"])
    old_rows = [settings.classes.index(name) for name in parent.classes]
    torch.testing.assert_close(
        network.head.weight[old_rows], parent.network.head.weight, atol=2e-3, rtol=0
    )


def test_start_of_another_task_is_refused(labelled_site):
    with pytest.raises(EdgeError, match=r"does classification, but .* labels for segmentation"):
        create_recipe(labelled_site, TOMATO)


@pytest.fixture(scope="module")
def new_class_run(drawn_sets, tmp_path_factory):
    """A run on one class that the parent lacks, which sorts before all of the parent's."""
    root = tmp_path_factory.mktemp("replay")
    shutil.copytree(drawn_sets / "classes/train/spotted", root / "data/anthracnose")
    recipe = create_recipe(root / "data", TOMATO, steps=60, learning_rate=1e-2)
    return loop.train(recipe, root / "data", root / "run", save_figures=False).directory


def test_classifier_trains_only_its_heads(new_class_run):
    before, after = (
        load_trained_network(source).network.state_dict() for source in (TOMATO, new_class_run)
    )
    changed_keys = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed_keys == {"head.weight", "head.bias", "leaf.weight", "leaf.bias"}


def test_exported_head_learns_the_new_class_and_keeps_the_parents(new_class_run):
    source = load_run_source(new_class_run)
    model, files = fit_model(wrap_network(*load_run(new_class_run)), source)
    parent = open_bundle(TOMATO)
    parent_head = read_head(parent)
    exported = replace(parent, files=files)
    classes = np.array(model.manifest.classes)
    parent_classes = np.array(parent.manifest.classes)

    assert measure_model(model, new_class_run.parent / "data").figures["accuracy_pct"] >= 75
    assert model.head.temperature == parent_head.temperature
    for old, new in zip(read_holdout(parent).sets, read_holdout(exported).sets, strict=False):
        assert list(classes[new.labels]) == list(parent_classes[old.labels])
        old_accuracy = (predict_labels(parent_head, old.features) == old.labels).mean()
        assert (predict_labels(model.head, new.features) == new.labels).mean() > old_accuracy - 0.04
    statistics = read_class_statistics(exported)
    assert set(classes[statistics.labels]) == set(classes)
    is_healthy = parent_classes[predict_labels(parent_head, statistics.foliage_cells)] == "healthy"
    cell_classes = classes[predict_labels(model.head, statistics.foliage_cells[is_healthy])]
    assert is_healthy.sum() > 30
    assert (cell_classes == "healthy").mean() > 0.9


def test_run_as_start_is_refused_if_training_would_erase_its_classes(new_class_run):
    data_directory = new_class_run.parent / "data"
    with pytest.raises(EdgeError, match=r"no photo of bacterial_spot, .* --all-layers"):
        create_recipe(data_directory, new_class_run)
    parent = load_trained_network(new_class_run)
    recipe = create_fine_tuning_recipe(data_directory, new_class_run, parent, all_layers=True)
    assert not recipe.replay
