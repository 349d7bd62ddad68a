import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from edge_training import loop, validation
from edge_training.export_sources import load_run
from edge_training.head_refit import WeightedFeatures, fit_head
from edge_training.recipe import Recipe
from edge_training.validation import read_best_score

IS_DISEASE = torch.tensor([0.0, 1.0, 1.0])
RECIPE = Recipe(
    task="classification",
    backbone="test_vit",
    pretrained=False,
    steps=1,
    batch=4,
    sides=[64],
    checks=1,
    sets=[{"kind": "leaves"}],
)


def compute_falling_scores(curve_rows):
    return [-row["step"] for row in curve_rows]


def test_refit_tells_diseases_apart_and_keeps_the_disease_probability_of_cells():
    torch.manual_seed(0)
    labels = torch.arange(300) % 3
    features = 20 + 5 * torch.eye(3)[labels] + torch.randn(300, 3)
    cells = 20 + 3 * torch.randn(500, 3)
    head = nn.Linear(3, 3)
    with torch.no_grad():  # it tells healthy from diseased, but not one disease from the other
        head.weight.zero_()[0, 0] = 2
        head.bias.copy_(torch.tensor([-45.0, 0, 0]))
    expected_disease = head(cells).softmax(-1) @ IS_DISEASE
    fit_head(
        head, WeightedFeatures(features, torch.eye(3)[labels], torch.ones(300)), cells, IS_DISEASE
    )
    assert (head(features).argmax(-1) == labels).float().mean() > 0.97
    assert (head(cells).softmax(-1) @ IS_DISEASE - expected_disease).abs().mean() < 0.06


def test_refit_head_raises_the_validation_accuracy_of_a_short_run(drawn_sets, tmp_path):
    plain_score, refitted_score = (
        read_best_score(
            loop.train(
                RECIPE.copy_with_overrides(refit_head=refits_head),
                drawn_sets / "classes",
                tmp_path / str(refits_head),
                save_figures=False,
            )
        )
        for refits_head in (False, True)
    )
    assert refitted_score >= plain_score + 20


@pytest.mark.parametrize("patience", [1, None])
def test_best_earlier_check_is_exported_with_refitted_and_joined_head(
    drawn_sets, tmp_path, monkeypatch, patience
):
    data_directory = drawn_sets / "classes"
    recipe = RECIPE.model_copy(update={"network": "mobilenet", "backbone": None})
    loop.train(recipe, data_directory, tmp_path / "companion", save_figures=False)
    monkeypatch.setattr(validation, "_compute_scores", compute_falling_scores)
    monkeypatch.setattr(
        loop, "refit_head", lambda objective, _: objective.network.head.bias.data.fill_(100)
    )
    recipe = RECIPE.copy_with_overrides(
        companion=str(tmp_path / "companion"), refit_head=True, steps=3, checks=3, patience=patience
    )
    run = loop.train(recipe, data_directory, tmp_path / "run", save_figures=False)
    _, network = load_run(run.directory)
    assert network.companion_gain == 1
    assert network.head.bias.tolist() == pytest.approx([70, 70], abs=1)
    checkpoint = load_file(run.checkpoint_path)
    assert checkpoint["network/companion_gain"] == 0
    assert checkpoint["network/head.bias"].abs().max() < 1


def test_second_round_trains_and_refits_without_the_companion(drawn_sets, tmp_path):
    data_directory = drawn_sets / "classes"
    mobilenet_recipe = RECIPE.model_copy(update={"network": "mobilenet", "backbone": None})
    loop.train(mobilenet_recipe, data_directory, tmp_path / "companion", save_figures=False)
    recipe = RECIPE.copy_with_overrides(companion=str(tmp_path / "companion"))
    first_run = loop.train(recipe, data_directory, tmp_path / "first", save_figures=False)
    recipe = recipe.copy_with_overrides(start=first_run.directory, refit_head=True)
    run = loop.train(recipe, data_directory, tmp_path / "second", save_figures=False)
    assert load_file(run.checkpoint_path)["network/companion_gain"] == 0
    _, network = load_run(run.directory)
    companion_weight = load_run(tmp_path / "companion")[1].head.weight
    assert network.companion_gain == 1
    torch.testing.assert_close(
        network.head.weight[:, -companion_weight.shape[1] :], 0.3 * companion_weight
    )
