"""From a drive that the starter gets wrong to a better, deployed bundle, by the commands alone."""

from pathlib import Path

import cv2
import numpy as np
from support.mask_labels import write_label
from support.processes import parse_json_lines, write_config
from support.tiny_bundles import copy_bundle

import edge
from edge.bundle.manifest import FOREST_FILE
from edge.bundle.reader import open_bundle
from edge.config import read_config
from edge.imaging.reader import find_images, read_image
from edge.imaging.transforms import resize_antialiased
from edge.synthetic.rows import RowLayout, SyntheticRow

TRAINING_OPTIONS = ["--steps", 80, "--set", "sides=[160]", "--set", "batch=4"]


def draw_site_views(seed):
    """Return views of a variety with slate-blue leaves, which the starter takes for background."""
    row = SyntheticRow(RowLayout(6.0, gaps=((2.0, 2.8),)), seed)
    views = [row.render_view(start_m) for start_m in np.arange(0, 4.8, 0.6)]
    return [
        (np.where(mask[..., None], image[..., [1, 0, 0]], image), mask) for image, mask in views
    ]


def label_frames(directory, views):
    for path in sorted(directory.glob("*.[jp][pn]g")):
        frame = cv2.imread(str(path))
        _, mask = min(views, key=lambda view: cv2.norm(view[0], frame))
        for draft_path in directory.glob(f"edge-labels/{path.stem}.*"):
            draft_path.unlink()
        write_label(path, {"foliage": mask > 0}, kind="canopy")


def predict_green_row(bundle_path):
    view = SyntheticRow(RowLayout(2.0, mildew=((0, 0.5),)), 33).render_view(0)[0]
    network = edge.load(bundle_path, precision="fp32").network((320, 512))
    return network.run(resize_antialiased(view, (320, 512)))["mask"]


def measure_int8_leaf_error(bundle_path, leaf_directory):
    """Return the mean error of INT8's masks on real leaves, which no frame of the site resembles.

    A drawn leaf does not show the fault: its error is the same with or without wider calibration.
    """
    photos = [
        resize_antialiased(read_image(path), (160, 160)) for path in find_images([leaf_directory])
    ]
    networks = [
        edge.load(bundle_path, precision=precision).network((160, 160))
        for precision in ("fp32", "int8")
    ]
    exact, rounded = (
        np.array([network.run(photo)["mask"] for photo in photos]) for network in networks
    )
    return np.abs(rounded - exact).mean()


def test_fine_tuned_bundle_is_better_and_deploys(tmp_path, monkeypatch, invoke_edge, request):
    monkeypatch.chdir(tmp_path)
    views = draw_site_views(seed=31)
    size = views[0][0].shape[1::-1]
    video = cv2.VideoWriter(str(tmp_path / "drive.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 0.5, size)
    for image, _ in views:
        video.write(image)
    video.release()
    held_out_views = draw_site_views(seed=32)
    (tmp_path / "held-out").mkdir()
    for index, (image, _) in enumerate(held_out_views):
        cv2.imwrite(str(tmp_path / f"held-out/{index}.png"), image)
    label_frames(tmp_path / "held-out", held_out_views)

    nano = copy_bundle("grape-nano", tmp_path / "nano")
    selector = copy_bundle(nano, tmp_path / "selector", second_stage=nano)  # instead of large
    invoke_edge("select", "drive.avi", "--count", 4, "--out", "frames", "--bundle", selector)
    label_frames(tmp_path / "frames", views)
    invoke_edge("train", "frames", "--start", "grape-nano", "--out", "run", *TRAINING_OPTIONS)
    invoke_edge("export", "run", "--out", "site.zip")
    [comparison] = parse_json_lines(
        invoke_edge("compare", "grape-nano", "site.zip", "held-out", "--json")
    )
    iou = comparison["metrics"]["foliage_iou"]
    assert comparison["verdict"] == "better"
    assert 1 - iou["new"] < (1 - iou["old"]) / 2
    assert np.abs(predict_green_row("site.zip") - predict_green_row(nano)).mean() < 0.002
    assert open_bundle(Path("site.zip")).files[FOREST_FILE] == open_bundle(nano).files[FOREST_FILE]

    config_path = write_config(tmp_path, "drive.avi")
    invoke_edge("deploy", "site.zip", "--config", config_path)
    deployed = open_bundle(read_config(config_path).bundle)
    assert deployed.sha256 == open_bundle(tmp_path / "site.zip").sha256
    assert deployed.manifest.parent_sha256 == open_bundle(Path("grape-nano")).sha256

    # Last, since the fixture skips the test where the public sets are absent.
    leaf_directory = request.getfixturevalue("shared_data") / "downy_severity/val/images"
    assert measure_int8_leaf_error("site.zip", leaf_directory) < 0.02
