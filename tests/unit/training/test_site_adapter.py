from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support.mask_labels import write_label

from edge.errors import EdgeError
from edge.imaging.transforms import resize_antialiased
from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_training import loop
from edge_training.default_recipes import create_fine_tuning_recipe
from edge_training.models.factory import create_model
from edge_training.models.loading import load_trained_network
from edge_training.models.site_adapter import SiteGate
from edge_training.recipe import Recipe

GRAPE = Path("grape-nano")
FRAME_SIZE = (96, 160)
# The order of the colour channels at each site.
GREEN_SITE = [0, 1, 2]
BLUE_SITE = [1, 0, 0]
RED_SITE = [0, 0, 1]


def draw_frames(site, seed):
    row = SyntheticRow(RowLayout(4.0), seed)
    views = (row.render_view(start_m)[0][..., site] for start_m in np.arange(0, 3, 0.5))
    return np.stack([resize_antialiased(view.copy(), FRAME_SIZE) for view in views])


def fine_tune(directory, start, site, all_layers=False, **overrides):
    """Teach `start` that no pixel of `site` is foliage, and return the run's directory."""
    directory.mkdir()
    for index, frame in enumerate(draw_frames(site, seed=1)):
        cv2.imwrite(str(directory / f"{index}.png"), frame)
        write_label(directory / f"{index}.png", {"foliage": np.zeros(FRAME_SIZE, bool)}, "canopy")
    parent = load_trained_network(start)
    recipe = create_fine_tuning_recipe(directory, start, parent, all_layers=all_layers)
    recipe = recipe.copy_with_overrides(
        steps=4, batch=4, sides=[64], frame=FRAME_SIZE, sets=recipe.sets[:1], **overrides
    )
    return loop.train(recipe, directory, directory / ".run", save_figures=False).directory


@torch.no_grad()
def predict_logits(source, site, width=None):
    network = load_trained_network(source).network.eval()
    return network(torch.from_numpy(draw_frames(site, seed=2)[:, :, :width]))["mask"]


@pytest.fixture(scope="module")
def blue_run(tmp_path_factory):
    return fine_tune(tmp_path_factory.mktemp("sites") / "blue", GRAPE, BLUE_SITE)


def test_fine_tuning_changes_unseen_frames_of_the_site_and_no_other_site(blue_run):
    change = predict_logits(blue_run, BLUE_SITE) - predict_logits(GRAPE, BLUE_SITE)
    assert (change[:, 0].mean((1, 2)) < -0.1).all()
    assert torch.equal(predict_logits(blue_run, GREEN_SITE), predict_logits(GRAPE, GREEN_SITE))


def test_adapter_for_frames_leaves_square_photos_of_the_site_unchanged(blue_run):
    before, after = (predict_logits(source, BLUE_SITE, width=96) for source in (GRAPE, blue_run))
    assert torch.equal(after, before)


def test_second_site_keeps_the_first(blue_run, tmp_path):
    red_run = fine_tune(tmp_path / "red", blue_run, RED_SITE)
    assert not torch.equal(predict_logits(red_run, RED_SITE), predict_logits(blue_run, RED_SITE))
    assert torch.equal(predict_logits(red_run, BLUE_SITE), predict_logits(blue_run, BLUE_SITE))


def test_second_round_on_one_site_starts_from_the_first(blue_run, tmp_path):
    run = fine_tune(tmp_path / "blue", blue_run, BLUE_SITE, learning_rate=1e-12)
    torch.testing.assert_close(predict_logits(run, BLUE_SITE), predict_logits(blue_run, BLUE_SITE))


def test_all_layers_trains_the_backbone_of_an_adapted_parent(blue_run, tmp_path):
    run = fine_tune(tmp_path / "red", blue_run, RED_SITE, all_layers=True)
    assert load_trained_network(run).settings.site_count == 0
    before, after = (load_trained_network(source).network.backbone for source in (GRAPE, run))
    assert not torch.equal(next(before.stages.parameters()), next(after.stages.parameters()))


def test_site_count_must_follow_the_parents(tmp_path):
    with pytest.raises(EdgeError, match=r"site_count must be 1, .* got 3"):
        fine_tune(tmp_path / "blue", GRAPE, BLUE_SITE, site_count=3)


def test_only_the_new_decoder_of_a_transformer_is_trained():
    recipe = Recipe(
        task="segmentation",
        backbone="test_vit",
        start=GRAPE,
        site_count=2,
        batch=4,
        sides=[64],
        sets=[{"kind": "labelled"}],
    )
    network = create_model(recipe, 4, pretrained=False).train()
    network(torch.randint(255, (2, 64, 64, 3)))["mask"].sum().backward()
    trained_names = [name for name, value in network.named_parameters() if value.grad is not None]
    assert {name.split(".decoder.")[0] for name in trained_names} == {"adapters.1"}
    assert not any(module.training for module in network.base.modules())


@pytest.mark.parametrize("image_count", [1, 2, 20, 60])
@pytest.mark.parametrize("spread", [0, 1])
def test_gate_is_open_on_its_own_images_and_closed_far_away(image_count, spread):
    """With a `spread` of 0, the images are copies of one."""
    torch.manual_seed(0)
    axes = torch.randn(8, 128)
    features = (spread * torch.randn(image_count, 1, 8) + torch.randn(image_count, 6, 8)) @ axes
    gate = SiteGate(128)
    gate.fit_site(features)
    assert (gate(features[:, 0]) == 1).all()
    assert (gate(30 * torch.randn(50, 128)) == 0).all()
