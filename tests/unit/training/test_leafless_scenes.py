import numpy as np

from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_training.augmentation.leafless_scenes import create_collage
from edge_training.data import classification
from edge_training.data.pseudo_masks import find_green
from edge_training.default_recipes import create_default_recipe
from edge_training.tasks import create_dataset


def test_collage_of_a_green_photo_has_no_foliage_colour():
    photo_bgr = SyntheticRow(RowLayout(1.0)).render_view(0)[0]
    rng = np.random.default_rng(0)
    collages = [create_collage(rng, 96, lambda: photo_bgr) for _ in range(30)]
    assert find_green(photo_bgr).mean() > 0.4
    assert np.mean([find_green(collage).mean() for collage in collages]) < 0.02


def test_default_classifier_trains_on_collages_as_leafless(drawn_sets, monkeypatch):
    marker_bgr = np.full((64, 64, 3), 77, np.uint8)
    monkeypatch.setattr(classification, "create_collage", lambda *_: marker_bgr)
    data_directory = drawn_sets / "classes"
    recipe = create_default_recipe(data_directory).copy_with_overrides(batch=128, sides=[64])
    batch = create_dataset(recipe, data_directory).create_batch(0)
    is_collage = (batch.images == 77).flatten(1).all(1)
    assert is_collage.sum() >= 2
    assert (batch.target[is_collage, classification.LEAF] == 0).all()
    assert (batch.weight[is_collage, classification.LEAF] == 1).all()
