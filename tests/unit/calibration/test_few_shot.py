from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import MultiTaskLasso, Ridge
from support.colour_bundles import write_class_images, write_classifier
from support.processes import parse_json_lines, run_edge

import edge
from edge.inference.model import Head
from edge_calibration.few_shot import assessment, ridge
from edge_calibration.few_shot.head_update import HeadUpdater
from edge_calibration.few_shot.heads import FeatureSamples, predict_labels
from edge_calibration.few_shot.holdout import Holdout, HoldoutSet
from edge_calibration.few_shot.selection import select_images
from edge_calibration.research import class_features, ici
from edge_calibration.research.episodes import EpisodeProtocol


@pytest.fixture(scope="module")
def classes():
    """Six classes that differ in a few directions, under noise that is strong in a few others."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(6, 300, 40)) * np.geomspace(1.6, 0.4, 40)
    return dict(zip("abcdef", 4 + 0.55 * rng.normal(size=(6, 1, 40)) + noise, strict=True))


def create_noisy_samples():
    rng = np.random.default_rng(1)
    labels = np.arange(60) % 3
    features = np.eye(5)[labels] + rng.normal(0, 0.15, (60, 5))
    labels[:4] = (labels[:4] + 1) % 3
    return features, labels


def test_incidental_path_matches_a_group_lasso_solver():
    features, labels = create_noisy_samples()
    targets = np.eye(3)[labels]
    penalties, sizes = ici.compute_incidental_path(features, targets)
    design = np.eye(60) - features @ np.linalg.pinv(features)
    for step in (0, 5, 20, 35):
        solver = MultiTaskLasso(
            penalties[step] / 60, fit_intercept=False, tol=1e-10, max_iter=50_000
        )
        expected = np.linalg.norm(solver.fit(design, design @ targets).coef_, axis=0)
        assert sizes[step] == pytest.approx(expected, abs=2e-3)


def test_wrong_labels_are_the_least_credible():
    assert set(np.argsort(ici.rank_by_credibility(None, *create_noisy_samples()))[-4:]) == {
        0,
        1,
        2,
        3,
    }


@pytest.mark.parametrize("classifier", ["svm", "knn", "forest", "logistic"])
@pytest.mark.parametrize(("learner", "transductive"), [("ici", False), ("confidence", True)])
def test_published_learners_beat_chance(classes, classifier, learner, transductive):
    protocol = EpisodeProtocol(learner, classifier, 3, 5, 5, transductive)
    assert protocol.run(classes, 2)["accuracy_pct"] > 50


@pytest.mark.parametrize("feature_count", [5, 40])
def test_leave_one_out_prediction_equals_a_fit_without_the_sample(feature_count):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(18, feature_count))
    targets = rng.normal(size=(18, 3))
    weights = rng.uniform(0.1, 1, 18)
    _, leave_one_out = ridge.solve_ridge(inputs, targets, weights)
    reference = Ridge(ridge.L2_PENALTY, fit_intercept=False).fit(
        inputs[1:], targets[1:], weights[1:]
    )
    assert leave_one_out[0] == pytest.approx(reference.predict(inputs[:1])[0])


def test_self_training_gains_and_tolerates_imbalance_and_outliers(classes):
    rng = np.random.default_rng(0)
    protocol = EpisodeProtocol(ways=6, unlabelled=40)
    accuracies = []
    for _ in range(25):
        episode = protocol.draw_episode(classes, rng)
        pool = episode.unlabelled
        imbalanced = np.vstack([pool[:40], pool[40::20]])
        outliers = np.vstack([pool[::2], rng.normal(4, 2, (120, 40))])
        answers = [
            protocol.predict(replace(episode, unlabelled=unlabelled))
            for unlabelled in (pool[:0], pool, imbalanced, outliers)
        ]
        accuracies.append(np.mean(np.equal(answers, episode.query_labels), axis=1))
    supervised, balanced, with_imbalance, with_outliers = 100 * np.mean(accuracies, axis=0)
    assert balanced > supervised + 2
    assert min(with_imbalance, with_outliers) > supervised - 0.5


def test_selection_takes_central_images_of_every_cluster():
    rng = np.random.default_rng(0)
    clusters = np.repeat([0, 1, 2], [100, 20, 10])
    points = 8 * np.eye(6)[clusters] + rng.normal(size=(130, 6))
    selected, _ = select_images(points, 9, 3)
    assert np.bincount(clusters[selected]).tolist() == [3, 3, 3]
    distances = np.linalg.norm(points[:, 3:], axis=1)
    assert distances[selected].mean() < 0.8 * distances.mean()


@pytest.mark.parametrize(("rate", "total"), [(0.6, 20), (0.9, 20), (0.98, 189)])
def test_accuracy_interval_covers_another_sample(rate, total):
    first, second = np.random.default_rng(0).binomial(total, rate, (2, 2000))
    intervals = {
        count: assessment.predict_accuracy_interval(np.arange(total) < count)
        for count in set(first)
    }
    low, high = np.transpose([intervals[count] for count in first])
    observed = np.round(100 * second / total, 1)
    assert 0.95 <= np.mean((low <= observed) & (observed <= high)) < 1


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("episodes")
    for name in ("purple_spot", "yellow_spot"):
        write_class_images(directory / "set", name, range(18))
    return write_classifier(directory)


def test_episodes_reject_a_backbone_that_knows_the_classes(backbone):
    result = run_edge("episodes", backbone.parent, "--bundle", backbone, "--classes", "rust,other")
    assert "was trained on rust" in result.stderr


def test_episodes_give_a_row_for_each_learner_and_seed(backbone):
    options = ("--classes", "purple_spot,yellow_spot", "--shots", 1, "--unlabelled", "queries")
    options += ("--episodes", 2, "--seeds", 2, "--json")
    result = run_edge("episodes", backbone.parent / "set", "--bundle", backbone, *options)
    assert [
        (row["learner"], row["seed"], row["mean_f1"]) for row in parse_json_lines(result.stdout)
    ] == [(learner, seed, 1) for learner in ("default", "ici", "confidence") for seed in (0, 1)]


def test_cached_embeddings_need_no_inference(backbone, tmp_path):
    arguments = ([backbone.parent / "set"], ["purple_spot"], tmp_path / "cache.npz")
    model = edge.load(backbone)
    computed = class_features.load_class_features(model, *arguments)
    cached = class_features.load_class_features(replace(model, network=None), *arguments)
    assert np.array_equal(cached["purple_spot"], computed["purple_spot"])


@pytest.mark.parametrize("diseased_above", [0.5, 1])
def test_new_class_loses_just_under_the_limit_on_other_images(diseased_above):
    """Every old image is healthy, and the new class overlaps them."""
    rng = np.random.default_rng(0)
    head = Head(np.float32(1), np.float32(0.6), np.zeros((4, 3)), np.float32([0.8, 0, 0]))
    head = replace(head, healthy_indices=(0,), diseased_above=diseased_above)
    samples = FeatureSamples(rng.normal(1, 1, (5, 4)), np.full(5, 3), np.zeros((0, 4)))
    other_features = rng.normal(size=(20_000, 4))
    losses = []
    for _ in range(100):
        holdout = Holdout([HoldoutSet("val", rng.normal(size=(200, 4)), np.zeros(200, int))])
        updated = HeadUpdater(head, None, holdout, 0.02).fit(samples).head
        losses.append((predict_labels(updated, other_features) != 0).mean())
    assert 0.015 < np.mean(losses) < 0.02
