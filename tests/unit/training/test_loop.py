import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.processes import parse_json_lines, run_edge

from edge.datasets.indexing import read_image_table
from edge.errors import EdgeError
from edge_training import loop
from edge_training.augmentation.geometric import warp_whole_image
from edge_training.data.boxes import read_boxes
from edge_training.data.samples import create_sample
from edge_training.default_recipes import create_default_recipe
from edge_training.export_sources import load_run, load_run_source
from edge_training.models.factory import create_model
from edge_training.objectives.classification import run_tiled
from edge_training.recipe import find_recipe
from edge_training.run import RunDirectory
from edge_training.validation import Validator

RECIPE = """
task = "{task}"
steps = {steps}
batch = 8
sides = [64]
pretrained = false
checks = 1
[[sets]]
kind = "{kind}"
"""


def write_small_recipe(directory, task="tomato", steps=4):
    kind = "leaves" if task == "tomato" else "masked"
    (directory / "recipe.toml").write_text(RECIPE.format(task=task, steps=steps, kind=kind))
    return directory / "recipe.toml"


@pytest.mark.parametrize(
    ("task", "data", "metric_name", "minimum"),
    [("tomato", "classes", "accuracy_pct", 80), ("grape", "masked", "subject_leaf_iou", 0.75)],
)
def test_train_export_evaluate_and_bench(
    drawn_sets, tmp_path, invoke_edge, task, data, metric_name, minimum
):
    run = tmp_path / "run"
    bundle = tmp_path / "bundle"
    recipe_path = write_small_recipe(tmp_path, task, 120)
    invoke_edge("train", drawn_sets / data, "--recipe", recipe_path, "--out", run)
    expected_names = {"curves.csv", "curves.png", "confusion.png", "mistakes.png"}
    assert expected_names < {path.name for path in run.iterdir()}
    invoke_edge("export", run, "--out", bundle)
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert list(manifest["variants"][0]["accuracy"]) == [f"{data}/val"]
    evaluated = invoke_edge(
        "evaluate", drawn_sets / data, "--split", "val", "--bundle", bundle, "--json"
    )
    assert json.loads(evaluated)[metric_name] > minimum
    benched = run_edge(
        "bench", "--bundle", bundle, "--precision", "fp32", "--seconds", 0.2, "--json"
    )
    assert [line["task"] for line in parse_json_lines(benched.stdout)] == [task]


def test_killed_run_resumes_to_the_same_weights(drawn_sets, tmp_path, monkeypatch):
    recipe = find_recipe(str(write_small_recipe(tmp_path)))
    recipe = recipe.copy_with_overrides(ema_decay=0.9, self_training=0.5)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_STEPS", 2)

    def interrupt_training(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    loop.train(recipe, drawn_sets / "classes", tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        loop.train(recipe, drawn_sets / "classes", tmp_path / "cut", interrupt_training)
    steps = []
    loop.train(
        recipe,
        drawn_sets / "classes",
        tmp_path / "cut",
        lambda progress: steps.append(progress.step),
    )
    uninterrupted, resumed = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("whole", "cut")
    )
    assert steps == [3, 4]
    torch.testing.assert_close(resumed, uninterrupted)
    with pytest.raises(EdgeError, match="other settings"):
        loop.train(recipe.model_copy(update={"seed": 1}), drawn_sets / "classes", tmp_path / "cut")


def test_run_killed_during_a_check_repeats_one_step(drawn_sets, tmp_path, monkeypatch):
    recipe = find_recipe(str(write_small_recipe(tmp_path)))
    arguments = (recipe, drawn_sets / "classes", tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "run_check", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            loop.train(*arguments)
    steps = []
    run = loop.train(*arguments, lambda progress: steps.append(progress.step), save_figures=False)
    assert steps == [4]
    assert (run.directory / "best.safetensors").exists()


def test_moved_run_finds_its_validation_photos(drawn_sets, tmp_path):
    recipe = find_recipe(str(write_small_recipe(tmp_path, steps=1)))
    run = loop.train(recipe, drawn_sets / "classes", tmp_path / "run", save_figures=False)
    expected = read_image_table(run.get_listing_path(0))
    (tmp_path / "archive").mkdir()
    moved_run = RunDirectory(run.directory.rename(tmp_path / "archive/run"))
    assert read_image_table(moved_run.get_listing_path(0)) == expected != []


def test_export_source_omits_the_listings_of_data_that_has_moved(drawn_sets, tmp_path):
    data_directory = shutil.copytree(drawn_sets / "classes", tmp_path / "data")
    recipe = find_recipe(str(write_small_recipe(tmp_path, steps=1)))
    run = loop.train(recipe, data_directory, tmp_path / "run", save_figures=False)
    data_directory.rename(tmp_path / "moved")
    source = load_run_source(run.directory)
    assert run.get_listing_path(0).exists()
    assert (source.negative_sets, source.validation) == ([], {})


def test_deferred_losses_equal_those_read_at_each_step(drawn_sets, tmp_path, monkeypatch):
    recipe = find_recipe(str(write_small_recipe(tmp_path, steps=5)))
    immediate = []
    deferred = []
    data_directory = drawn_sets / "classes"
    loop.train(recipe, data_directory, tmp_path / "a", immediate.append, save_figures=False)
    monkeypatch.setattr(loop, "LOSS_READ_INTERVAL_STEPS", 3)
    loop.train(recipe, data_directory, tmp_path / "b", deferred.append, save_figures=False)
    assert [progress.step for progress in deferred] == [1, 2, 3, 4, 5]
    assert deferred == immediate
    assert (tmp_path / "a/curves.csv").read_text() == (tmp_path / "b/curves.csv").read_text()


def test_diverged_run_saves_no_checkpoint(drawn_sets, tmp_path, monkeypatch):
    recipe = find_recipe(str(write_small_recipe(tmp_path)))
    network = create_model(recipe, 2, pretrained=False)
    torch.nn.init.constant_(network.head.bias, torch.nan)
    monkeypatch.setattr(loop, "LOSS_READ_INTERVAL_STEPS", 20)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_STEPS", 2)
    with pytest.raises(loop.DivergenceError, match="at step 0"):
        loop.train(recipe, drawn_sets / "classes", tmp_path / "run", network=network)
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_bad_photos_are_all_named_before_training(tmp_path):
    for name in ("a/one.jpg", "b/two.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with pytest.raises(EdgeError, match=r"one\.jpg.*two\.jpg"):
        loop.train(create_default_recipe(tmp_path), tmp_path, tmp_path / ".run")
    with pytest.raises(EdgeError, match="expected a directory for each class"):
        loop.train(create_default_recipe(tmp_path / "a"), tmp_path / "a", tmp_path / ".run")
    assert not (tmp_path / ".run").exists()


def test_test_split_is_never_trained_on(tmp_path):
    (tmp_path / "test").mkdir()
    with pytest.raises(EdgeError, match="no train directory"):
        create_default_recipe(tmp_path)
    with pytest.raises(EdgeError, match="a test split"):
        create_default_recipe(tmp_path / "test")


def test_boxes_are_read_as_a_spreadsheet_saves_them(tmp_path):
    path = tmp_path / "leaf_boxes.csv"
    path.write_text("Boxes\n\nFile;X0;Y0;X1;Y1\n;;;;\ntrain\\a.jpg;0,1;0,2;0,5;1\n", "utf-8-sig")
    assert read_boxes(path) == {tmp_path / "train/a.jpg": [(0.1, 0.2, 0.5, 1)]}
    path.write_text("file,x0,y0,x1,y1\na.jpg,10,20,50,90\n")
    with pytest.raises(EdgeError, match="in fractions"):
        read_boxes(path)


def test_warp_moves_labels_with_their_pixels():
    image = np.zeros((90, 140, 3), np.uint8)
    image[10:50, 20:70] = 255
    sample = create_sample(image, [(image[..., 0] > 0, 1)] * 2)
    for seed in range(10):
        warped = warp_whole_image(np.random.default_rng(seed), sample, 64, zoom=0.8)
        levels = warped.image_bgr[..., 0]
        is_blended = (levels > 0) & (levels < 255)  # only the image is interpolated
        assert is_blended.mean() < 0.05
        np.testing.assert_array_equal(levels[~is_blended], warped.target[..., 0][~is_blended])


def test_tiling_gives_each_image_its_own_cells():
    def sample_cells(images):
        return {"mask": images[:, ::32, ::32].permute(0, 3, 1, 2)}

    images = torch.randint(255, (8, 64, 64, 3))
    assert torch.equal(run_tiled(sample_cells, images)["mask"], sample_cells(images)["mask"])


def test_early_stopping_exports_the_weights_of_the_best_check(drawn_sets, tmp_path, monkeypatch):
    accuracies = iter([50, 90, 70, 60, 99])
    checked_weights = []

    def measure_scripted(model, source):
        checked_weights.append(model.head.weight.copy())
        return SimpleNamespace(figures={"accuracy_pct": next(accuracies)})

    monkeypatch.setattr("edge_training.validation.measure_model", measure_scripted)
    recipe = find_recipe(str(write_small_recipe(tmp_path, steps=5)))
    recipe = recipe.copy_with_overrides(checks=5, patience=2)
    loop.train(recipe, drawn_sets / "classes", tmp_path / "run", save_figures=False)
    assert len(checked_weights) == 4
    exported_weight = load_run(tmp_path / "run")[1].head.weight.detach().numpy().T
    np.testing.assert_array_equal(exported_weight, checked_weights[1])
    assert not np.array_equal(exported_weight, checked_weights[-1])


def test_training_leaves_denormal_floats_enabled(drawn_sets, tmp_path):
    recipe = find_recipe(str(write_small_recipe(tmp_path, steps=1)))
    loop.train(recipe, drawn_sets / "classes", tmp_path / "run", save_figures=False)
    assert np.finfo(float).smallest_normal / 2 > 0
