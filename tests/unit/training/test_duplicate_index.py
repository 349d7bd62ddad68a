import shutil

import pytest

from edge.errors import EdgeError
from edge_training.data import duplicate_index
from edge_training.data.duplicate_index import load_duplicate_groups


@pytest.fixture
def image_paths(drawn_sets, tmp_path):
    names = ["0.png", "5.png", "11.png"]
    return [
        shutil.copy(drawn_sets / "classes/train/healthy" / name, tmp_path / name) for name in names
    ]


def test_unchanged_images_are_not_decoded_again(image_paths, monkeypatch):
    assert load_duplicate_groups(image_paths).tolist() == [0, 1, 2]
    monkeypatch.delattr(duplicate_index, "read_image")
    assert load_duplicate_groups(image_paths).tolist() == [0, 1, 2]


def test_replaced_image_invalidates_the_index(image_paths):
    load_duplicate_groups(image_paths)
    shutil.copy2(image_paths[0], image_paths[2])
    assert load_duplicate_groups(image_paths).tolist() == [0, 1, 0]


def test_deleted_image_is_reported(image_paths):
    load_duplicate_groups(image_paths)
    image_paths[1].unlink()
    with pytest.raises(EdgeError, match=r"5\.png"):
        load_duplicate_groups(image_paths)
