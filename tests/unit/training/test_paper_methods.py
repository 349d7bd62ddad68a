from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.processes import parse_json_lines, run_edge

import edge
from edge.errors import EdgeError
from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_export.pipeline import export_bundle
from edge_training import loop
from edge_training.data.splits import split_set
from edge_training.export_sources import load_run, load_run_source
from edge_training.models.mobile import BACKBONE
from edge_training.objectives.classification import ClassificationLoss, compute_separation_penalty
from edge_training.objectives.pseudo_labels import PseudoLabels
from edge_training.recipe import RECIPES, ImageSet, TeacherSettings, find_recipe
from edge_training.research.ablations import compute_accuracy_interval, run_ablation
from edge_training.research.published import PooledClassifier
from edge_training.tasks import create_dataset

ONE_SET = [ImageSet(kind="leaves")]
TINY = {"steps": 2, "sides": [64], "batch": 4, "checks": 1, "pretrained": False}


def use_small_teacher(recipe):
    return recipe.copy_with_overrides(
        teacher=TeacherSettings(**dict(recipe.teacher) | {"model": BACKBONE, "side": 64})
    )


def test_every_built_in_recipe_is_valid():
    assert len([find_recipe(path.stem) for path in RECIPES.glob("*.toml")]) > 8


def test_sresnet_has_about_three_quarters_of_resnet_50s_parameters():
    sresnet_count, resnet_count = (
        sum(map(torch.numel, PooledClassifier(name, 4).parameters()))
        for name in ("sresnet", "resnet50")
    )
    assert sresnet_count / resnet_count == pytest.approx(0.75, abs=0.05)


def test_published_segmenter_trains_and_small_one_exports_with_a_forest(drawn_sets, tmp_path):
    loop.train(
        find_recipe("mildew-paper").copy_with_overrides(**TINY).copy_with_overrides(steps=1),
        drawn_sets / "masked",
        tmp_path / "w48",
        save_figures=False,
    )
    loop.train(
        find_recipe("mildew-small").copy_with_overrides(**TINY).copy_with_overrides(steps=15),
        drawn_sets / "masked",
        tmp_path / "run",
        save_figures=False,
    )
    source = load_run_source(tmp_path / "run")
    manifest = export_bundle(
        type(source)(**vars(source) | {"validation": None}), tmp_path / "bundle"
    )
    assert manifest.method == "paper"
    assert "forest.npz" in edge.load(tmp_path / "bundle").manifest.files
    results = edge.grade(drawn_sets / "masked/val/images", bundle=tmp_path / "bundle")
    assert any(leaf.severity_pct is not None for leaf in results)
    with pytest.raises(EdgeError, match="lacks a 'lesion' mask"):
        edge.grade(drawn_sets, bundle=tmp_path / "bundle", method="network")


def test_resnet_12_trains_exports_and_runs_like_any_bundle(drawn_sets, tmp_path):
    recipe = (
        find_recipe("few-shot-paper")
        .copy_with_overrides(**TINY)
        .copy_with_overrides(sets=ONE_SET, steps=30, width=0.1)
    )
    loop.train(recipe, drawn_sets / "classes", tmp_path / "run", save_figures=False)
    export_bundle(load_run_source(tmp_path / "run"), tmp_path / "bundle")
    assert (
        edge.evaluate(drawn_sets / "classes", bundle=tmp_path / "bundle").figures["accuracy_pct"]
        > 80
    )
    benched = run_edge(
        "bench", "--bundle", tmp_path / "bundle", "--precision", "fp32", "--seconds", 0.2, "--json"
    )
    assert parse_json_lines(benched.stdout)[0]["p50_ms"] > 0, benched.stderr


def test_fixmatch_ablation_has_a_row_for_each_variant(drawn_sets, tmp_path):
    recipe = use_small_teacher(
        find_recipe("fixmatch-paper").copy_with_overrides(**TINY, width=0.25, fixmatch={"batch": 4})
    )
    rows = run_ablation("fixmatch", recipe, drawn_sets / "classes", tmp_path, 1)
    names = [row["variant"] for row in rows]
    assert len(names) == 7
    assert names[0] == "labels alone"
    assert names[5] == "with all three"


def test_sresnet_ablation_has_four_rows_and_precision_recall_curves(drawn_sets, tmp_path):
    recipe = find_recipe("sresnet-paper").copy_with_overrides(**TINY, width=0.06)
    rows = run_ablation("sresnet", recipe, drawn_sets / "classes", tmp_path, 1)
    assert len(rows) == 4
    assert "mean_f1" in rows[0]
    assert all(
        row["accuracy_low_pct"] <= row["accuracy_pct"] <= row["accuracy_high_pct"] for row in rows
    )
    assert (tmp_path / "sresnet-0/test/precision-recall.png").exists()


def test_accuracy_interval_of_identical_seeds_is_the_binomial_one():
    is_correct = np.tile(np.arange(400) < 200, (3, 1))
    assert compute_accuracy_interval(is_correct) == pytest.approx((45.1, 54.9), abs=0.5)


def test_accuracy_interval_includes_the_variation_between_seeds():
    is_correct = np.arange(10_000) < np.array([[4000], [5000], [6000]])
    assert compute_accuracy_interval(is_correct) == pytest.approx((40, 60), abs=1)


def test_few_labels_recipe_learns_from_a_csv_with_unlabelled_rows(drawn_sets, tmp_path):
    paths = sorted((drawn_sets / "classes/train").glob("*/*"))
    rows = [f"{path},{path.parent.name * (int(path.stem) < 2)}" for path in paths]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    recipe = use_small_teacher(
        find_recipe("few-labels").copy_with_overrides(**TINY, fixmatch={"batch": 8})
    ).copy_with_overrides(steps=6)
    loop.train(recipe, tmp_path / "labels.csv", tmp_path / "run", save_figures=False)
    admitted = load_file(tmp_path / "run/checkpoint.safetensors")["pseudo_labels/admitted"].numpy()
    truth = np.array([path.parent.name == "spotted" for path in paths if int(path.stem) >= 2])
    prior = PseudoLabels(create_dataset(recipe, tmp_path / "labels.csv")).prior.numpy()
    # Six steps cannot overrule the teacher, which guesses from two labelled images of each class.
    is_teacher_correct = prior.argmax(1) == truth
    assert is_teacher_correct.mean() >= 0.9
    assert (admitted >= 0).mean() > 0.8
    assert (admitted == truth)[(admitted >= 0) & is_teacher_correct].all()


def test_thresholds_follow_the_clusters_early_and_the_class_counts_later():
    recipe = SimpleNamespace(fixmatch=SimpleNamespace(adaptive=True), teacher=None)
    pseudo_labels = PseudoLabels(
        SimpleNamespace(recipe=recipe, pool=[0] * 10, classes="abc", teacher=None)
    )
    pseudo_labels.cluster_class[:] = 1
    predictions = indices = torch.arange(3)
    assert pseudo_labels.compute_thresholds(predictions, indices).tolist() == pytest.approx(
        [0.95, 0.8, 0.95]
    )
    pseudo_labels.admitted[:6] = torch.tensor([0, 0, 0, 0, 1, 1])
    assert pseudo_labels.compute_thresholds(predictions, indices).tolist() == pytest.approx(
        [0.95, 0.875, 0.8]
    )
    assert pseudo_labels(
        torch.tensor([[0.9, 0.05, 0.05], [0.05, 0.05, 0.9]]).log(), indices[:2]
    ).tolist() == [-1, 2]


def test_focal_loss_matches_the_formula():
    recipe = SimpleNamespace(smoothing=0, sigmoid=False, focal_gamma=2)
    loss = ClassificationLoss.compute_class_loss(
        SimpleNamespace(recipe=recipe, alpha=torch.tensor([1.5, 0.5])),
        torch.tensor([0.8, 0.2]).log(),
        torch.tensor([1.0, 0.0]),
    )
    assert loss.item() == pytest.approx(-1.5 * 0.2**2 * np.log(0.8), rel=1e-4)


def test_separation_penalty_ignores_unlabelled_samples_and_absent_classes():
    features = torch.tensor([[0.0, 0], [0, 2], [4, 1], [9, 9]], requires_grad=True)
    penalty = compute_separation_penalty(features, torch.tensor([0, 0, 2, -1]), class_count=4)
    penalty.backward()
    assert penalty.item() == pytest.approx(1 / 4, rel=1e-3)
    assert features.grad[:, 0].tolist() == pytest.approx([1 / 32, 1 / 32, -1 / 16, 0], rel=1e-3)


def test_separation_penalty_of_sresnet_uses_the_features_before_its_dense_layers(drawn_sets):
    recipe = find_recipe("sresnet-paper").copy_with_overrides(**TINY, width=0.06)
    dataset = create_dataset(recipe.copy_with_overrides(batch=16), drawn_sets / "classes")
    network = PooledClassifier("sresnet", 2, width=0.06)
    torch.nn.init.zeros_(network.head.weight)  # so that only the penalty has a gradient before it
    ClassificationLoss(network, dataset)(dataset.create_batch(0), step=0).backward()
    assert network.body[0][0].weight.grad.any()
    assert not network.body[-2].weight.grad.any()


def test_generated_split_keeps_duplicates_together_and_leaks_are_reported(tmp_path):
    render_view = SyntheticRow(RowLayout(4.0)).render_view
    for index in range(30):
        crop = render_view(0.3 * (index // 3))[0][100:228, :128]
        (tmp_path / "own/a").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(
            str(tmp_path / f"own/a/{index // 3}-{index}.png"), np.rot90(crop, index % 3).copy()
        )
    (tmp_path / "own/a/.DS_Store").touch()
    split = split_set(ONE_SET[0], tmp_path / "own")
    train, val = ({photo.path.name[0] for photo in part} for part in (split.train, split.val))
    assert len(val) == 1
    assert train & val == set()
    assert ".DS_Store" in split.notes[0]
    (tmp_path / "own").rename(tmp_path / "train")
    (tmp_path / "val/a").mkdir(parents=True)
    (tmp_path / "train/a/0-0.png").rename(tmp_path / "val/a/0-0.png")
    assert "0-0.png (val)" in split_set(ONE_SET[0], tmp_path).notes[-1]


def test_seeds_study_repeats_a_recipe_on_pooled_sets(drawn_sets, tmp_path, invoke_edge):
    settings = ["steps=2", "batch=4", "sides=[64]", "width=0.06", "checks=1"]
    output = invoke_edge(
        *("ablate", "seeds", drawn_sets, "--sets", "classes", "--recipe", "sresnet-paper"),
        *("--seeds", 2, "--out", tmp_path, "--json"),
        *(argument for setting in settings for argument in ("--set", setting)),
    )
    [row] = parse_json_lines(output)
    assert row["accuracy_sd"] is not None
    assert [load_run(tmp_path / f"the-recipe-{seed}")[0].recipe.seed for seed in (0, 1)] == [0, 1]
