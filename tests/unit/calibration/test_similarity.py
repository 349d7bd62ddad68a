from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.colour_bundles import COLOURS_BGR, write_class_images, write_classifier
from support.tiny_bundles import copy_bundle

import edge
from edge.bundle.manifest import SIMILARITY_FILE
from edge.bundle.reader import BundleError, open_bundle
from edge.bundle.writer import serialize_arrays
from edge.inference.model import Head, read_head
from edge_calibration.adapting import adapt_bundle
from edge_calibration.few_shot.class_statistics import TrainingEmbeddings
from edge_calibration.few_shot.embedding import embed_images
from edge_calibration.few_shot.head_update import HeadUpdater
from edge_calibration.few_shot.heads import FeatureSamples
from edge_calibration.few_shot.holdout import Holdout, HoldoutSet
from edge_calibration.model.similarity import calibrate_similarity, fit_similarity

FEATURE_COUNT = 16
HEAD = Head(np.float32(1), np.float32(0.62), 0.4 * np.eye(FEATURE_COUNT, 3), np.zeros(3))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("classifier"))


def draw_features(count, seed):
    """Draw three Gaussian classes, each displaced along the feature of its index."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(size=(count, FEATURE_COUNT))
    return 3 * np.eye(FEATURE_COUNT)[labels] + noise, labels


def create_training_embeddings():
    """The cells of an image differ mostly in feature 4."""
    features, labels = draw_features(900, 0)
    cell_offsets = np.random.default_rng(1).normal(size=features.shape)
    cell_offsets[:, 4] *= 30
    return TrainingEmbeddings(features, cell_offsets, labels, labels)


def calibrate_head(head):
    holdout = Holdout([HoldoutSet("val", *draw_features(600, 2))])
    similarity = calibrate_similarity(fit_similarity(create_training_embeddings()), head, holdout)
    return replace(head, similarity=similarity)


def measure_ok_fraction(head, features):
    return np.mean([head.find_unsure_reason(row) is None for row in features])


def count_ok(directory, bundle):
    return [result.status for result in edge.diagnose(directory, bundle=bundle)].count("ok")


def test_cells_without_a_leaf_are_not_sampled(bundle, tmp_path):
    [path] = write_class_images(tmp_path, "healthy", [0]).glob("*/*")
    image_bgr = np.full((96, 96, 3), COLOURS_BGR["not_a_leaf"], np.uint8)
    image_bgr[:16] //= 2
    texture = np.tile(np.random.default_rng(0).integers(40, size=(8, 8, 1)), (12, 12, 1))
    model = edge.load(bundle)
    lengths = []
    for rows, name in ((slice(32, 64), "healthy"), (slice(48, 64), "rust")):
        image_bgr[rows] = COLOURS_BGR[name]
        cv2.imwrite(str(path), image_bgr + np.uint8(texture))
        lengths.append(np.linalg.norm(embed_images(model, [path]).cell_offsets, axis=1))
    assert lengths[0].max() < 0.1 * lengths[1].min()


def test_new_class_discounts_cell_variation_and_ignores_excluded_features():
    training = create_training_embeddings()
    head = replace(HEAD, similarity=fit_similarity(training, excluded_feature_count=1))
    sample = training.statistics.compute_mean() + 4 * np.isin(np.arange(FEATURE_COUNT), [3, 4, 15])
    samples = FeatureSamples(sample[None], np.array([3]), np.zeros((0, FEATURE_COUNT)))
    weight = HeadUpdater(head, training.statistics, Holdout(), 0.02).fit(samples).head.weight[:, 3]
    assert 0 < weight[4] < 0.2 * weight[3]
    assert weight[15] == 0


def test_graph_without_cells_gets_no_similarity():
    training = create_training_embeddings()
    assert fit_similarity(replace(training, cell_offsets=0 * training.cell_offsets)) is None


@pytest.mark.parametrize("temperature", [0.3, 1, 1.3])
def test_calibration_keeps_the_ok_fraction_of_known_classes(temperature):
    head = replace(HEAD, temperature=np.float32(temperature))
    features, _ = draw_features(1500, 3)
    assert measure_ok_fraction(calibrate_head(head), features) == pytest.approx(
        measure_ok_fraction(head, features) + 0.02, abs=0.06
    )


def test_unknown_class_with_the_same_logits_is_unsure():
    features, _ = draw_features(300, 3)
    features[:, 5:9] += 4
    assert measure_ok_fraction(HEAD, features) > 0.4
    assert measure_ok_fraction(calibrate_head(HEAD), features) < 0.2


def test_similarity_never_makes_a_guess_ok():
    head = calibrate_head(HEAD)
    similarity = replace(head.similarity, slope=100.0)
    head = replace(head, weight=0.1 * HEAD.weight, similarity=similarity)
    assert head.find_unsure_reason(3 * np.eye(FEATURE_COUNT)[0]) == "low confidence"


def test_bundle_is_unsure_of_an_unknown_problem_only_with_its_similarity(bundle, tmp_path):
    unknown = write_class_images(tmp_path, "purple_spot", range(8))
    model = edge.load(bundle)
    assert count_ok(unknown, replace(model, head=replace(model.head, similarity=None))) >= 6
    assert count_ok(unknown, bundle) == 0
    assert count_ok(bundle.parent / "val", bundle) == 60


@pytest.mark.parametrize("class_name", ["purple_spot", "blight"], ids=["new", "site"])
def test_adapted_bundle_is_sure_of_the_adapted_class(bundle, tmp_path, class_name):
    labelled = write_class_images(tmp_path / "labelled", class_name, range(5), "purple_spot")
    adapt_bundle(labelled, tmp_path / "out", bundle=bundle)
    unseen = write_class_images(tmp_path / "unseen", class_name, range(10, 20), "purple_spot")
    assert count_ok(unseen, tmp_path / "out") >= 9


def test_new_crop_drops_the_similarity_of_the_old_classes(bundle, tmp_path):
    for name in ("purple_spot", "yellow_spot"):
        write_class_images(tmp_path / "labelled", name, range(3))
    adapt_bundle(tmp_path / "labelled", tmp_path / "out", bundle=bundle, new_crop=True)
    assert SIMILARITY_FILE not in open_bundle(tmp_path / "out").files


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": np.array(2)}, "upgrade edge"), ({"whitening": np.eye(5)}, "for 5 features")],
)
def test_unsuitable_similarity_file_is_rejected(bundle, tmp_path, changes, message):
    content = serialize_arrays(open_bundle(bundle).read_arrays(SIMILARITY_FILE) | changes)
    copy = copy_bundle(bundle, tmp_path / "copy", {SIMILARITY_FILE: content})
    with pytest.raises(BundleError, match=message):
        read_head(open_bundle(copy))
