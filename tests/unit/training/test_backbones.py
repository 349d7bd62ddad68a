from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import edge
from edge_export.pipeline import export_bundle
from edge_training import loop
from edge_training.export_sources import load_run_source
from edge_training.models.backbones import create_backbone
from edge_training.models.ensemble import EnsembleClassifier
from edge_training.models.loading import load_resampled_weights
from edge_training.models.pretrained import PretrainedExtractor
from edge_training.recipe import Recipe, find_recipe
from edge_training.tasks import create_manifest

SWIN = "swin_tiny_patch4_window7_224"


def test_swin_embedding_has_one_value_for_each_channel(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(  # random weights need no download
        timm, "create_model", lambda name, _, **options: create_model(name, False, **options)
    )
    outputs = PretrainedExtractor(SWIN, 64)(torch.zeros(1, 64, 64, 3))
    assert outputs["features"].shape == (1, 768, 2, 2)


def test_transformer_backbone_computes_what_timm_does():
    backbone = create_backbone("test_vit", 64, pretrained=False).eval()
    images = torch.randint(255, (2, 64, 64, 3))
    tokens = backbone.model.forward_features(backbone.normalise(images))
    expected = tokens[:, 1:].transpose(1, 2).unflatten(2, (4, 4))
    torch.testing.assert_close(backbone(images)[-1], expected)


@pytest.mark.parametrize(
    ("backbone", "task", "set_name", "kind"),
    [
        ("test_resnet", "segmentation", "masked", "masked"),
        ("test_vit", "classification", "classes", "leaves"),
        (SWIN, "classification", "classes", "leaves"),
    ],
)
def test_timm_backbone_trains_and_exports_to_int8(
    drawn_sets, tmp_path, backbone, task, set_name, kind
):
    recipe = Recipe(
        task=task,
        backbone=backbone,
        pretrained=False,
        steps=3,
        batch=4,
        sides=[64],
        frame=(64, 96),
        checks=1,
        sets=[{"kind": kind}],
    )
    loop.train(recipe, drawn_sets / set_name, tmp_path / "run", save_figures=False)
    source = load_run_source(tmp_path / "run")
    export_bundle(source, tmp_path / "bundle")
    model = edge.load(tmp_path / "bundle", precision="int8")
    size = model.manifest.inputs.frame
    image = np.random.default_rng(0).integers(255, size=(*size, 3), dtype=np.uint8)
    expected = source.original(size).run(image)["mask"]
    np.testing.assert_allclose(model.network(size).run(image)["mask"], expected, atol=0.1)


def test_frozen_blocks_get_no_gradient():
    backbone = create_backbone("test_vit", 64, pretrained=False)
    backbone.freeze_blocks(4)
    backbone(torch.zeros(2, 64, 64, 3, dtype=torch.uint8))[-1].square().sum().backward()
    has_gradient = [block.attn.qkv.weight.grad is not None for block in backbone.model.blocks]
    assert has_gradient == [False] * 4 + [True] * 2
    assert backbone.model.patch_embed.proj.weight.grad is None


def test_weights_resampled_to_another_size_give_the_parents_features():
    parent, network = (
        EnsembleClassifier("test_vit", size, 3, pretrained=False).eval() for size in (128, 64)
    )
    torch.nn.init.normal_(parent.backbone.model.pos_embed)
    load_resampled_weights(network, parent.state_dict(), Path("parent"))
    images = torch.randint(255, (2, 64, 64, 3))
    torch.testing.assert_close(network(images), parent(images))


def compute_logits(classifier, images):
    return classifier.head(classifier(images)["features"].mean((2, 3)))


def test_joined_ensemble_gives_the_weighted_mean_of_both_networks_logits():
    network = EnsembleClassifier("test_vit", 64, 3, pretrained=False).eval()
    images = torch.randint(255, (2, 64, 64, 3))
    own_logits = compute_logits(network, images)
    expected = 0.7 * own_logits + 0.3 * compute_logits(network.companion, images)
    network.join_companion()
    torch.testing.assert_close(compute_logits(network, images), expected)


def test_separated_ensemble_gives_the_backbones_own_logits_again():
    network = EnsembleClassifier("test_vit", 64, 3, pretrained=False).eval()
    images = torch.randint(255, (2, 64, 64, 3))
    expected = compute_logits(network, images)
    network.join_companion()
    network.separate_companion()
    torch.testing.assert_close(compute_logits(network, images), expected)


def test_companion_with_other_classes_is_refused(drawn_sets, tmp_path):
    recipe = Recipe(
        task="classification",
        backbone="test_vit",
        companion="tomato-nano",
        pretrained=False,
        batch=4,
        sides=[64],
        sets=[{"kind": "leaves"}],
    )
    with pytest.raises(edge.EdgeError, match=r"companion tomato-nano has the classes"):
        loop.train(recipe, drawn_sets / "classes", tmp_path / "run")


@pytest.mark.parametrize(("augment", "expected"), [("field", True), ("plain", False)])
def test_photos_are_rotated_only_for_a_classifier_that_trained_on_rotations(augment, expected):
    recipe = find_recipe("leaves-large").copy_with_overrides(augment=augment)
    manifest = create_manifest(recipe, ["healthy", "spotted"], torch.nn.Identity())
    assert manifest.inputs.canonical_pose == expected
