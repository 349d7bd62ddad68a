import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.onnx_models import build_engines, save_classifier
from support.processes import run_edge
from support.tiny_bundles import CLASSIFIER, GREEN_BGR, SEGMENTER, YELLOW_BGR, draw_frame

import edge
from edge.bundle.reader import open_bundle
from edge.errors import EdgeError
from edge.evaluation.measure import Report
from edge.evaluation.training_overlap import read_training_fingerprints
from edge.inference.backend import BlockingBackend
from edge.inference.model import read_head
from edge.inference.probes import make_probes, measure_probe_error
from edge.perception.results import LeafGrade
from edge_calibration.few_shot.class_statistics import read_class_statistics
from edge_calibration.few_shot.holdout import read_holdout
from edge_export import candidates, output_cache, pipeline
from edge_export.external_onnx import ExternalOnnxModel, create_onnx_source
from edge_export.parity import check_agreement, check_parity
from edge_export.source import create_bundle_source
from edge_training.export_cli import export


def create_source(path, **options):
    external = ExternalOnnxModel(save_classifier(path, **options), (0, 0, 0), (1, 1, 1))
    return create_onnx_source(replace(external, classes=["red", "blue"]))


def list_precisions(path):
    return [variant.precision for variant in open_bundle(path).manifest.variants]


def test_command_writes_every_variant_of_a_classifier(labelled_photos, tmp_path):
    output_path = tmp_path / "own.zip"
    process = run_edge(
        *("export", save_classifier(tmp_path / "model.onnx"), "--out", output_path),
        *("--classes", "red,blue", "--data", labelled_photos, "--crop", "Apple"),
        *("--mean", 0, 0, 0, "--std", 1, 1, 1),
    )
    assert process.returncode == 0, process.stderr
    assert edge.evaluate(labelled_photos, bundle=output_path).figures["accuracy_pct"] == 100
    assert list_precisions(output_path) == ["fp32", "fp16", "int8", "int8"]
    bundle = open_bundle(output_path)
    assert bundle.manifest.crop == "apple"
    assert build_engines(bundle, tmp_path / "timing") == ["fp32", "fp16", "int8"]


def test_existing_output_is_refused(tmp_path):
    with pytest.raises(EdgeError, match="exists already"):
        export(CLASSIFIER, shutil.copyfile(SEGMENTER, tmp_path / "own.zip"))


def test_fp16_needs_no_data(tmp_path):
    pipeline.export_bundle(create_source(tmp_path / "model.onnx"), tmp_path / "own")
    assert list_precisions(tmp_path / "own") == ["fp32", "fp16"]


@pytest.mark.parametrize("parent_path", [SEGMENTER, CLASSIFIER], ids=lambda path: path.stem)
def test_refit_on_unlabelled_frames_adds_int8_and_keeps_the_rest(parent_path, frames, tmp_path):
    export(parent_path, tmp_path / "site", frames)
    parent = open_bundle(parent_path)
    child = open_bundle(tmp_path / "site")
    assert list_precisions(child.path) == ["fp32", "fp16", "int8", "int8"]
    assert child.manifest.parent_sha256 == parent.sha256
    assert child.manifest.thresholds == parent.manifest.thresholds
    assert all(
        child.files[name] == parent.files[name] for name in parent.files if name != "probes.npz"
    )


def test_refit_without_data_is_refused(tmp_path):
    with pytest.raises(EdgeError, match="give --data"):
        export(SEGMENTER, tmp_path / "site")


def test_compact_form_of_a_convolutional_model_is_refused(frames, tmp_path):
    with pytest.raises(EdgeError, match="needs a transformer"):
        export(SEGMENTER, tmp_path / "site", frames, compact=True)


def test_graph_that_differs_from_its_original_is_refused(tmp_path):
    original = BlockingBackend(lambda _: {"scores": np.ones((1, 1, 1, 2))})
    source = replace(create_source(tmp_path / "model.onnx"), original=lambda _: original)
    with pytest.raises(EdgeError, match="FP32 graph differs"):
        pipeline.export_bundle(source, tmp_path / "own")


@pytest.mark.parametrize("has_labels", [True, False])
def test_variant_that_fails_the_gate_is_not_written(
    labelled_photos, tmp_path, monkeypatch, caplog, has_labels
):
    always_blue = create_source(tmp_path / "blue.onnx", weights=((0, 0, 0), (0, 0, 1))).graph
    monkeypatch.setattr(candidates, "convert_to_fp16", lambda _: always_blue)
    monkeypatch.setattr(pipeline, "measure_probe_error", lambda *_: 0.0)
    source = replace(
        create_source(tmp_path / "model.onnx"),
        calibration=[labelled_photos],
        validation={"photos": labelled_photos} if has_labels else None,
    )
    pipeline.export_bundle(source, tmp_path / "own")
    expected = "accuracy falls by 50.00" if has_labels else "expected accuracy falls by 48."
    assert f"fp16.onnx is not written: {expected}" in caplog.text
    assert "fp16" not in list_precisions(tmp_path / "own")


@pytest.mark.parametrize(
    ("severities_pct", "iou", "expected_fault"),
    [
        ((10.4, 19.6), 0.9, None),
        ((11, 19), 0.9, "shifts by 1.00"),
        ((10, 20), 0.89, "falls by 1.00"),
    ],
)
def test_parity_counts_shifts_in_either_direction(severities_pct, iou, expected_fault):
    def create_reports(severities_pct, iou):
        findings = [LeafGrade(status="ok", severity_pct=value) for value in severities_pct]
        return {"leaves": Report(findings, [], {}, lambda _: {"subject_leaf_iou": iou})}

    fault = check_parity(create_reports(severities_pct, iou), create_reports((10, 20), 0.9))
    assert expected_fault in fault if expected_fault else fault is None


@pytest.mark.parametrize(
    ("foliage_rows", "lesion_rows", "expected_fault"),
    [(100, 30, "severity shifts by 20.00 points"), (90, 10, "expected IoU falls by 10.00 points")],
)
def test_agreement_measures_mask_changes_without_labels(foliage_rows, lesion_rows, expected_fault):
    def create_model(foliage_rows, lesion_rows):
        mask = np.zeros((1, 100, 100, 4), np.float32)
        mask[:, :foliage_rows, :, 0] = 1
        mask[:, :lesion_rows, :, 2] = 1
        backend = BlockingBackend(lambda _: {"mask": mask})
        return replace(edge.load(SEGMENTER), network=lambda _: backend)

    variant = create_model(foliage_rows, lesion_rows)
    fault = check_agreement(variant, create_model(100, 10), [draw_frame(GREEN_BGR)])
    assert fault == f"{expected_fault}; the limit is 0.5"


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(10**6, 2), (1, 3)])
def test_output_cache_runs_each_image_once_until_full(monkeypatch, max_bytes, expected_count):
    monkeypatch.setattr(output_cache, "MAX_CACHE_BYTES", max_bytes)
    batches = []
    backend = BlockingBackend(lambda batch: batches.append(batch) or {"mask": 2.0 * batch})
    images = [np.full((2, 2, 3), value, np.uint8) for value in (1, 5, 1, 5)]
    outputs = output_cache.OutputCache(lambda _: backend).get_network((2, 2)).infer(images)
    assert [output["mask"].mean() for output in outputs] == [2, 10, 2, 10]
    assert len(batches) == expected_count


@pytest.mark.parametrize("channel", range(4))
def test_sampled_probes_detect_an_error_in_any_channel(channel):
    mask = np.ones((1, 128, 128, 4), np.float32)
    backend = BlockingBackend(lambda _: {"mask": mask})
    probes = make_probes(np.zeros((1, 8, 8, 3), np.uint8), [(8, 8)], lambda _: backend)
    mask[..., channel] = 0
    assert probes["mask_0_8x8"].size == mask.size / 4
    assert measure_probe_error(probes, backend, (8, 8)) == pytest.approx(0.5)


def test_classifier_with_features_stores_what_adapting_needs(tmp_path):
    for split, seeds in (("train", range(4)), ("val", range(4, 20))):
        for label, colour_bgr in (("healthy", GREEN_BGR), ("late_blight", YELLOW_BGR)):
            (tmp_path / split / label).mkdir(parents=True)
            for seed in seeds:
                image_bgr = draw_frame(colour_bgr, (64, 64), seed)
                cv2.imwrite(str(tmp_path / split / label / f"{seed}.png"), image_bgr)
    parent = open_bundle(CLASSIFIER)
    head = read_head(parent)
    source = replace(
        create_bundle_source(parent),
        parent=None,
        weight=head.weight,
        bias=head.bias,
        validation={"set/val": tmp_path / "val"},
        training_sets=[tmp_path / "train"],
    )
    pipeline.export_bundle(source, tmp_path / "own")
    bundle = open_bundle(tmp_path / "own")
    assert [len(holdout.labels) for holdout in read_holdout(bundle).sets] == [32]
    assert list(read_class_statistics(bundle).labels) == [0, 1]
    assert list(read_head(bundle).similarity.labels) == [0, 1]
    assert len(read_training_fingerprints(bundle)) == 8
