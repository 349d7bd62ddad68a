"""A checked bundle, kept in shared memory: a restart of inference never rereads the disk."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from edge.bundle.manifest import HEAD_FILE, MANIFEST_FILE, PROBES_FILE, ModelVariant
from edge.bundle.reader import Bundle
from edge.config import Config
from edge.daemon.worker_process import SPAWN
from edge.inference.model import (
    Model,
    find_bundle,
    get_default_runtime,
    list_candidate_variants,
    load_model,
)
from edge.perception.bands import check_bundle_compatibility
from edge.perception.refinement import load_second_stage


class _SharedStage:
    """The files that `variants` of one bundle need to run.

    Starting a worker blocks if its arguments overflow a pipe, so no file is among them.
    """

    def __init__(self, bundle: Bundle, variants: Iterable[ModelVariant]) -> None:
        self._bundle = replace(bundle, stored_manifest=b"", files={}, embedded_stage=None)
        files = {**bundle.files, MANIFEST_FILE: bundle.stored_manifest}
        graph_files = [name for variant in variants for name in variant.graph_files]
        self._files = {}
        for name in files.keys() & {*graph_files, HEAD_FILE, PROBES_FILE, MANIFEST_FILE}:
            self._files[name] = SPAWN.RawArray("B", len(files[name]))
            memoryview(self._files[name]).cast("B")[:] = files[name]

    def restore_bundle(self, embedded_stage: Bundle | None = None) -> Bundle:
        files = {name: bytes(content) for name, content in self._files.items()}
        stored_manifest = files.pop(MANIFEST_FILE)
        return replace(
            self._bundle,
            stored_manifest=stored_manifest,
            files=files,
            embedded_stage=embedded_stage,
        )


class SharedBundle:
    def __init__(self, config: Config) -> None:
        """Open the config's bundle. Raise EdgeError if it is damaged or does not fit."""
        bundle = find_bundle(config.bundle, config.crop)
        settings = config.inference
        self._runtime = settings.runtime or get_default_runtime()
        self._config = config
        model = self._load_model(bundle)
        check_bundle_compatibility(model, config)
        self.manifest = model.manifest  # a borrowed foliage mask changes the frame size
        self.inputs = model.manifest.inputs
        self.sha256 = bundle.sha256
        variants = list_candidate_variants(bundle, self._runtime, settings.precision)
        self._first_stage = _SharedStage(bundle, variants)
        reference = bundle.manifest.second_stage if settings.second_stage else None
        self.second_stage_name = reference.name if reference else None  # None if none is to run
        # A second stage that is a starter is opened by its worker, so that it delays nothing.
        self._embedded_stage = None
        if reference and (stage := bundle.embedded_stage):
            self._embedded_stage = _SharedStage(stage, stage.manifest.variants)

    def create_model(self) -> Model:
        return self._load_model(self._first_stage.restore_bundle())

    def create_second_stage(self) -> Model | None:
        embedded_stage = self._embedded_stage.restore_bundle() if self._embedded_stage else None
        bundle = self._first_stage.restore_bundle(embedded_stage)
        return load_second_stage(bundle, self._config.inference)

    def _load_model(self, bundle: Bundle) -> Model:
        settings = self._config.inference
        batch_size = len(self._config.cameras)
        return load_model(bundle, self._runtime, settings.precision, settings.threads, batch_size)
