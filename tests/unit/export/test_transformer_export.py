from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from support.onnx_models import build_engines
from support.tiny_bundles import SEGMENTER
from timm.models import SwinTransformer, VisionTransformer
from torch import nn

import edge
from edge.bundle.manifest import InputSpec, Manifest
from edge.bundle.reader import BundleError, open_bundle
from edge.inference.probes import compute_relative_error
from edge_export.from_torch import export_onnx, wrap_torch_module
from edge_export.pipeline import export_bundle
from edge_export.restore import restore_weights
from edge_export.source import ExportSource, create_bundle_source
from edge_export.weights import read_state_dict

SIZE = (64, 64)


class TinyVit(nn.Module):
    """Takes any image size, and has an outlier channel as DINOv2 does."""

    def __init__(self):
        super().__init__()
        self.vit = VisionTransformer(64, 16, num_classes=0, embed_dim=128, depth=2, num_heads=2)
        for block in self.vit.blocks:
            block.norm2.weight.data[0] = 300
            block.mlp.fc1.weight.data[:, 0] /= 300

    def forward(self, images):
        cells = self.vit.patch_embed.proj(images.float().permute(0, 3, 1, 2) / 64 - 2)
        positions = self.vit.pos_embed[:, 1:].reshape(1, 4, 4, -1).permute(0, 3, 1, 2)
        cells = cells + nn.functional.interpolate(positions, cells.shape[2:], mode="bicubic")
        tokens = self.vit.norm(self.vit.blocks(cells.flatten(2).transpose(1, 2)))
        return {"features": tokens.reshape(-1, *cells.shape[2:], 128)}


class TinySwin(nn.Module):
    def __init__(self):
        super().__init__()
        self.swin = SwinTransformer(
            64, num_classes=0, embed_dim=32, depths=(2, 1), num_heads=(1, 2), window_size=4
        )

    def forward(self, images):
        pixels = images.float().permute(0, 3, 1, 2) / 64 - 2
        return {"features": self.swin.forward_features(pixels)}


class TinyConvolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)
        )
        self.layers[1].running_var.fill_(1e5)  # beyond FP16
        nn.init.normal_(self.layers[1].bias, 1)

    def forward(self, images):
        return {"features": self.layers(images.float().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)}


@cache
def convert_network(network_class):
    torch.manual_seed(0)
    network = network_class().eval()
    frame = SIZE if network_class is TinySwin else (64, 96)
    manifest = Manifest(
        task="classification",
        crop="tomato",
        classes=[],
        inputs=InputSpec(photo=SIZE, frame=frame, portrait_frame=frame[::-1]),
        outputs={"features": []},
    )
    graph = export_onnx(network, ["features"], SIZE if network_class is TinySwin else None)
    backend = wrap_torch_module(network)
    return network, ExportSource(
        manifest, graph, lambda _: backend, state_dict=network.state_dict()
    )


@pytest.fixture
def image_bgr(row):
    return row.render_view(3.3)[0][100:164, 100:164].copy()


@pytest.fixture(scope="module")
def compact_bundle(frames, tmp_path_factory):
    _, source = convert_network(TinyVit)
    path = tmp_path_factory.mktemp("compact") / "bundle"
    export_bundle(replace(source, calibration=[frames], compact=True), path)
    return open_bundle(path)


def measure_error(backend, network, image_bgr):
    expected = wrap_torch_module(network).run(image_bgr)["features"]
    return compute_relative_error(backend.run(image_bgr)["features"], expected)


@pytest.mark.parametrize("network_class", [TinyVit, TinySwin])
def test_transformer_exports_in_every_precision(network_class, frames, image_bgr, tmp_path):
    network, source = convert_network(network_class)
    export_bundle(replace(source, calibration=[frames]), tmp_path / "b")
    for precision, max_error in (("fp32", 1e-4), ("fp16", 3e-3), ("int8", 0.02)):
        backend = edge.load(tmp_path / "b", precision=precision).network(SIZE)
        assert measure_error(backend, network, image_bgr) < max_error, precision
    bundle = open_bundle(tmp_path / "b")
    assert b"MatMulInteger" in bundle.files["int8-onnxruntime.onnx"]
    assert build_engines(bundle, tmp_path / "timing") == ["fp32", "fp16"]


def test_compact_bundle_stores_about_one_byte_for_each_weight(compact_bundle):
    network, _ = convert_network(TinyVit)
    weight_count = sum(parameter.numel() for parameter in network.parameters())
    byte_count = sum(
        len(content) for name, content in compact_bundle.files.items() if name != "probes.npz"
    )
    assert byte_count < 1.6 * weight_count  # a fifth of the weights are a convolution's, in FP16


def test_compact_bundle_runs_on_both_runtimes(compact_bundle, image_bgr, tmp_path):
    backend = edge.load(compact_bundle.path).network(SIZE)
    assert measure_error(backend, convert_network(TinyVit)[0], image_bgr) < 0.01
    assert build_engines(compact_bundle, tmp_path / "timing") == ["fp32", "fp16"]


def test_weights_read_from_a_compact_bundle_compute_what_it_does(compact_bundle, image_bgr):
    network = TinyVit()
    network.load_state_dict(read_state_dict(compact_bundle))
    assert measure_error(edge.load(compact_bundle.path).network(SIZE), network, image_bgr) < 1e-4


def test_compact_bundle_has_no_ranges_to_refit(compact_bundle):
    with pytest.raises(BundleError, match="nothing to refit"):
        create_bundle_source(compact_bundle)


@pytest.mark.parametrize("has_weights_file", [True, False])
def test_restored_network_computes_what_the_bundle_does(image_bgr, tmp_path, has_weights_file):
    original, source = convert_network(TinyConvolutional)
    export_bundle(source if has_weights_file else replace(source, state_dict=None), tmp_path / "b")
    network = TinyConvolutional()
    batch = torch.from_numpy(np.stack([image_bgr, 255 - image_bgr]))
    restore_weights(network, open_bundle(tmp_path / "b"), batch)
    assert measure_error(wrap_torch_module(network), original, image_bgr) < 1e-3


def test_restoring_into_another_architecture_is_refused():
    with pytest.raises(BundleError, match="do not fit the network"):
        restore_weights(TinyConvolutional(), open_bundle(SEGMENTER), torch.zeros(1, 8, 8, 3))
