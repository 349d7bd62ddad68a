import shutil
from pathlib import Path

import pytest

import edge
from edge_calibration.adapting import NEW_CLASS_MAX_LOSS_PTS, adapt_bundle


def test_five_real_images_add_a_class_at_the_reported_loss_and_keep_rows_healthy(
    shared_data, tmp_path
):
    image_paths = sorted((shared_data / "tomato_new_classes/train/leaf_miner").iterdir())
    labelled_paths = image_paths[::7][:5]
    (tmp_path / "labelled/leaf_miner").mkdir(parents=True)
    for path in labelled_paths:
        shutil.copy(path, tmp_path / "labelled/leaf_miner")
    field = shared_data / "tomato_field/val"
    outcome = adapt_bundle(
        tmp_path / "labelled", tmp_path / "out", bundle=Path("tomato-nano"), holdout=field
    )
    before, after = (
        edge.evaluate(field, bundle=bundle).figures["accuracy_pct"]
        for bundle in ("tomato-nano", tmp_path / "out")
    )
    assert before - after == pytest.approx(outcome.holdout[-1].loss_pts, abs=0.1)
    assert before - after <= NEW_CLASS_MAX_LOSS_PTS
    unseen_paths = [path for path in image_paths if path not in labelled_paths]
    labels = [result.label for result in edge.diagnose(unseen_paths, bundle=tmp_path / "out")]
    assert labels.count("leaf_miner") >= len(labels) / 4
    greenhouse_paths = sorted((shared_data / "tomato_rows/train/greenhouse").iterdir())[1::4]
    model = edge.load(tmp_path / "out")
    frames = edge.diagnose(greenhouse_paths, bundle=model, canopy=True)
    severities_pct = [frame.severity_pct for frame in frames]
    assert sum(pct >= model.manifest.thresholds.disease_pct for pct in severities_pct) <= 1
