import pickle
from dataclasses import asdict
from itertools import islice, repeat

import cv2
import numpy as np
import pytest
from PIL import Image
from support.synthetic_leaves import draw_striped_leaf

import edge

LEAF_BGR = draw_striped_leaf(0.3)
LEAF_RGB = LEAF_BGR[..., ::-1]


@pytest.mark.parametrize(
    ("photos", "channel_order", "count"),
    [
        (Image.fromarray(LEAF_RGB), None, 1),
        (Image.fromarray(LEAF_RGB).convert("RGBA"), "bgr", 1),
        (LEAF_RGB, "rgb", 1),
        ([LEAF_BGR, Image.fromarray(LEAF_RGB)], None, 2),
        (np.stack([LEAF_RGB] * 3), "rgb", 3),
    ],
    ids=["Pillow", "Pillow RGBA", "RGB view", "mixed list", "batch"],
)
def test_in_memory_images_give_the_same_result(stub_model, photos, channel_order, count):
    [expected] = edge.grade(LEAF_BGR, bundle=stub_model)
    results = edge.grade(photos, bundle=stub_model, channel_order=channel_order)
    assert list(results) == [expected] * count


def test_endless_iterable_is_consumed_lazily(stub_model):
    assert len(list(islice(edge.grade(repeat(LEAF_BGR), bundle=stub_model), 2))) == 2


def test_rgb_array_without_channel_order_is_never_ok(stub_model):
    with pytest.warns(UserWarning, match="channel_order='rgb'"):
        [result] = edge.grade(LEAF_RGB, bundle=stub_model)
    assert result.status == "unsure"
    assert "looks like RGB" in result.message


@pytest.mark.parametrize(
    ("photos", "cause"),
    [
        (LEAF_BGR / 255, "float64 of shape"),
        (LEAF_BGR[..., 0], r"shape \(400, 400\)"),
        ([None], "type NoneType"),
        (7, "type int"),
        (b"\xff\xd8", "type bytes"),
    ],
    ids=["float", "grey", "None", "int", "bytes"],
)
def test_invalid_photo_raises_edge_error(stub_model, photos, cause):
    with pytest.raises(edge.EdgeError, match=cause):
        edge.grade(photos, bundle=stub_model)


@pytest.mark.parametrize("is_file", [True, False])
def test_masks_are_in_the_pixels_of_the_full_image(stub_model, tmp_path, is_file):
    photo = cv2.resize(LEAF_BGR, (2000, 1600), interpolation=cv2.INTER_NEAREST)
    photo = cv2.add(photo, np.random.default_rng(0).integers(0, 20, photo.shape, np.uint8))
    cv2.imwrite(str(tmp_path / "a.jpg"), photo)
    [result] = edge.grade(tmp_path / "a.jpg" if is_file else photo, bundle=stub_model)
    expected = np.zeros((1600, 2000), bool)
    expected[400:640, 500:1500] = True
    lesion = result.masks["lesion"]
    assert (lesion & expected).sum() / (lesion | expected).sum() > 0.95


def test_plot_is_rgb_and_survives_reuse_of_the_array(stub_model):
    buffer_bgr = LEAF_BGR.copy()
    [result] = edge.grade(buffer_bgr, bundle=stub_model)
    buffer_bgr[:] = 0
    red, green, blue = np.asarray(result.plot())[380:440, 280:360].mean(axis=(0, 1))
    assert green > red > blue


def test_result_serializes_as_its_fields_alone(stub_model):
    [result] = edge.grade(LEAF_BGR, bundle=stub_model)
    assert vars(result) == asdict(result)
    assert pickle.loads(pickle.dumps(result)) == result


def test_notebook_shows_an_image_and_escapes_the_path(stub_model, tmp_path):
    formatters = pytest.importorskip("IPython.core.formatters")
    cv2.imwrite(str(tmp_path / "<b>.png"), LEAF_BGR)
    results = edge.grade(tmp_path, bundle=stub_model)
    assert "&lt;b&gt;.png" in formatters.HTMLFormatter()(results)
    [result] = results
    html = formatters.HTMLFormatter()(result)
    assert "data:image/jpeg;base64," in html
    assert "<b>" not in html


def test_dataframe_holds_every_result_even_if_consumed(stub_model):
    pytest.importorskip("pandas")
    results = edge.grade([draw_striped_leaf(0), LEAF_BGR], bundle=stub_model, scale="eppo")
    first = next(results)
    frame = results.to_dataframe()
    assert frame["grade"].tolist() == [1, 5]
    assert frame["scale"].tolist() == ["eppo"] * 2
    assert edge.to_dataframe([first]).equals(frame[:1])


def test_dir_lists_the_api():
    assert {"grade", "diagnose", "evaluate", "load", "analyse_trial"} <= set(dir(edge))
    assert all(getattr(edge, name) for name in dir(edge))
