import inspect
import re
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import fake_cuda
from support.processes import run_edge

import edge
from edge.bundle.reader import STARTERS, open_bundle
from edge.errors import EdgeError
from edge.imaging.transforms import resize_antialiased
from edge.inference import engine_cache, engines, tensorrt_runtime
from edge.inference.model import choose_variant, list_precisions

IMAGE_SIZE = (4, 6)
STARTER_NAMES = sorted(path.parent.name for path in STARTERS.glob("*/manifest.json"))
HAS_GPU = bool(find_spec("pycuda") and find_spec("tensorrt"))
# TensorRT for RTX accepts a timing cache but, unlike TensorRT, does not fill it.
pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")


def create_graph(body="mask = Cast <to = 1> (image)", batch="batch"):
    """Return an ONNX graph. By default its output is its input, as float32."""
    shape = f"[{batch}, rows, columns, 3]"
    text = f"""
        <ir_version: 9, opset_import: ["" : 18]>
        test (uint8{shape} image) => (float{shape} mask) {{ {body} }}
    """
    return onnx.parser.parse_model(text).SerializeToString()


def create_images(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, *IMAGE_SIZE, 3), np.uint8))


def get_masks(outputs):
    return [output["mask"] for output in outputs]


@pytest.fixture(scope="module")
def trt():
    pytest.importorskip("tensorrt_rtx_libs")
    return pytest.importorskip("tensorrt_rtx_bindings")


@pytest.fixture
def build_plan(trt, tmp_path):
    def build_test_plan(graph, size=IMAGE_SIZE, max_batch=4):
        logger = engines.create_logger(trt)
        return engines.build_plan(trt, logger, graph, size, max_batch, tmp_path / "gpu.timing")

    return build_test_plan


@pytest.fixture
def built_plans(trt, tmp_path, monkeypatch):
    """Install the fake GPU, and return the list to which each built plan is appended."""
    plans = []

    def build_test_plan(trt, logger, graph, *arguments):
        plans.append(engines.build_plan(trt, logger, graph, *arguments))
        fake_cuda.GRAPHS[plans[-1]] = graph
        return plans[-1]

    gpu = tensorrt_runtime.GpuContext(fake_cuda.replace_runtime(trt), fake_cuda)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tensorrt_runtime, "find_gpu", lambda: gpu)
    monkeypatch.setattr(tensorrt_runtime, "build_plan", build_test_plan)
    return plans


def open_backend(max_batch=2, **graph_options):
    return tensorrt_runtime.open_tensorrt(create_graph(**graph_options), IMAGE_SIZE, max_batch)


@pytest.mark.parametrize("name", STARTER_NAMES)
def test_builder_builds_every_starter_variant(build_plan, name):
    bundle = open_bundle(STARTERS / name)
    assert {"fp16", "fp32"} <= set(list_precisions(bundle, "tensorrt"))
    for precision in list_precisions(bundle, "tensorrt"):
        graph = bundle.read_graph(choose_variant(bundle, "tensorrt", precision))
        assert len(build_plan(graph, bundle.manifest.inputs.frame)) > 1e6


def test_parse_error_names_the_cause(build_plan):
    with pytest.raises(EdgeError, match=r"(?s)cannot parse .*Det"):
        build_plan(create_graph("pixels = Cast <to = 1> (image)\nmask = Det (pixels)"))


def test_build_error_includes_the_builders_message(build_plan):
    body = """
        weight = Constant <value = int8[3] {1, 2, 3}> ()
        factor = Cast <to = 1> (weight)
        pixels = Cast <to = 1> (image)
        mask = Mul (pixels, factor)
    """
    with pytest.raises(EdgeError, match=r"cannot build .* only allowed before DQ"):
        build_plan(create_graph(body))


def test_second_build_receives_the_first_builds_timing_cache(trt, build_plan, monkeypatch):
    received = []
    create_timing_cache = trt.IBuilderConfig.create_timing_cache

    def record_call(config, serialized):
        received.append(serialized)
        return create_timing_cache(config, b"")  # loading a cache needs a GPU

    monkeypatch.setattr(trt.IBuilderConfig, "create_timing_cache", record_call)
    monkeypatch.setattr(trt.ITimingCache, "serialize", lambda _: b"timings")
    build_plan(create_graph())
    build_plan(create_graph(), max_batch=2)
    assert received == [b"", b"timings"]


@pytest.mark.usefixtures("built_plans")
class TestBackend:
    def test_overlapping_batches_keep_their_order(self):
        images = create_images(3)
        backend = open_backend()
        backend.submit(images[:2])
        backend.submit(images[2:])
        np.testing.assert_array_equal(get_masks(backend.collect() + backend.collect()), images)

    @pytest.mark.parametrize("batch", ["batch", 1])
    @pytest.mark.parametrize("image_count", [0, 1, 4, 7])
    def test_infer_accepts_any_image_count(self, image_count, batch):
        images = create_images(image_count)
        np.testing.assert_array_equal(get_masks(open_backend(batch=batch).infer(images)), images)

    def test_infer_submits_the_next_batch_before_collecting(self, monkeypatch):
        backend = open_backend()
        calls = []
        submit = backend.submit
        collect = backend.collect
        monkeypatch.setattr(backend, "submit", lambda batch: calls.append("in") or submit(batch))
        monkeypatch.setattr(backend, "collect", lambda: calls.append("out") or collect())
        backend.infer(create_images(6))
        assert calls == ["in", "in", "out", "in", "out", "out"]

    def test_infer_allocates_nothing_and_releases_the_context(self):
        backend = open_backend()
        allocation_count = fake_cuda.DeviceAllocation.count
        backend.infer(create_images(5))
        assert fake_cuda.DeviceAllocation.count == allocation_count
        assert fake_cuda.Context.depth == 0

    def test_concurrent_threads_receive_their_own_outputs(self):
        images = create_images(40)
        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_array_equal(get_masks(pool.map(open_backend().run, images)), images)

    def test_failed_infer_leaves_no_pending_batch(self):
        images = create_images(3)
        backend = open_backend()
        with pytest.raises(ValueError, match="shape"):
            backend.infer([*images[:2], images[2][:1]])
        np.testing.assert_array_equal(get_masks(backend.infer(images[2:])), images[2:])

    def test_out_of_memory_raises_edge_error(self, monkeypatch):
        def fail_allocation(_):
            raise fake_cuda.Error("out of memory")

        monkeypatch.setattr(fake_cuda, "mem_alloc", fail_allocation)
        with pytest.raises(EdgeError, match="out of memory"):
            open_backend()


def test_cached_engine_is_reused(built_plans):
    open_backend()
    open_backend()
    [path] = engine_cache.get_cache_directory().glob("*.engine")
    assert len(built_plans) == 1
    assert re.fullmatch(r"\w{16}-Orin_nvgpu_-sm87-trt[\d.]+-4x6-batch2\.engine", path.name)


@pytest.mark.parametrize("fault", ["truncated", "rejected", "new_version"])
def test_unusable_cached_engine_is_rebuilt(built_plans, monkeypatch, fault):
    open_backend()
    [path] = engine_cache.get_cache_directory().glob("*.engine")
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-10])
    elif fault == "rejected":
        fake_cuda.GRAPHS.clear()
    else:
        monkeypatch.setattr(tensorrt_runtime.find_gpu().trt, "__version__", "99.0")
    open_backend()
    assert len(built_plans) == 2


def test_engine_runs_when_the_cache_is_unwritable(built_plans, tmp_path):
    (tmp_path / "edge").touch()
    images = create_images(1)
    np.testing.assert_array_equal(get_masks(open_backend().infer(images)), images)


def test_build_that_kills_the_process_is_refused_after_two_attempts(tmp_path):
    script = (
        "import os, pathlib; from edge.inference.engine_cache import load_or_build_engine; "
        "load_or_build_engine(pathlib.Path('a.engine'), lambda: os._exit(137), bytes)"
    )
    results = [
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
        for _ in range(3)
    ]
    assert [result.returncode for result in results] == [137, 137, 1]
    assert "died in 2 attempts" in results[-1].stderr
    # This process has another parent, as a worker has after a restart of the daemon.
    assert engine_cache.load_or_build_engine(tmp_path / "a.engine", lambda: b"plan", bytes)
    assert [path.name for path in tmp_path.iterdir()] == ["a.engine"]


def get_public_members(fake_class):
    return {
        name: member
        for name, member in vars(fake_class).items()
        if not name.startswith("_") and name != "depth"
    }


def get_parameter_names(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("class_name", ["Runtime", "ICudaEngine", "IExecutionContext"])
def test_fake_matches_tensorrt_signatures(trt, class_name):
    for name, member in get_public_members(getattr(fake_cuda, class_name)).items():
        real_member = getattr(getattr(trt, class_name), name)
        if not isinstance(member, property):
            overloads = re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", real_member.__doc__)
            required = [re.findall(r", (\w+): [^,=]+(?=,|$)", text) for text in overloads]
            assert get_parameter_names(member) in required, name


def test_fake_matches_pycuda_signatures():
    archives = list(Path(sys.prefix, "tools").glob("pycuda-*.tar.gz"))
    if not archives:
        pytest.skip("pycuda's source is not in .venv/tools; .ci/run downloads it")
    with tarfile.open(archives[0]) as archive:
        name = next(name for name in archive.getnames() if name.endswith("doc/driver.rst"))
        manual = archive.extractfile(name).read().decode()
    module_functions = {
        name: function
        for name, function in vars(fake_cuda).items()
        if re.match("init|mem|page", name)
    }
    sections = [(manual, module_functions)]
    for class_name in ("Context", "Device", "Stream", "Event"):
        text = re.search(rf"\.\. class:: {class_name}\b.*?(?=\n\.\. class)", manual, re.DOTALL)[0]
        sections.append((text, get_public_members(getattr(fake_cuda, class_name))))
    for text, functions in sections:
        for name, function in functions.items():
            documented = re.search(rf"(?:function|method):: {name}\((.*)\)", text)[1]
            actual = get_parameter_names(function)
            assert re.findall(r"(?:^|, )(\w+)", documented)[: len(actual)] == actual, name


@pytest.mark.skipif(HAS_GPU, reason="TensorRT is installed")
@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", "--runtime", "tensorrt"],
        ["export", STARTERS / "grape-nano", "--format", "tensorrt"],
    ],
)
def test_requesting_absent_tensorrt_names_the_extra(arguments):
    result = run_edge(*arguments)
    assert result.returncode == 1
    assert "'tensorrt' extra" in result.stderr


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, with the 'tensorrt' extra")
@pytest.mark.parametrize("name", STARTER_NAMES)
def test_gpu_outputs_match_cpu_outputs(row, name):
    reference = edge.load(STARTERS / name, runtime="onnxruntime")
    size = reference.manifest.inputs.frame
    frame = resize_antialiased(row.render_view(3.2)[0], size)
    expected = reference.network(size).run(frame)["mask"]
    for precision in list_precisions(reference.bundle, "tensorrt"):
        model = edge.load(STARTERS / name, runtime="tensorrt", precision=precision)
        assert np.abs(model.network(size).run(frame)["mask"] - expected).mean() < 0.02, precision
