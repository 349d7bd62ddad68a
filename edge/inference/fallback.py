"""Fall back to a bundle's next variant when one cannot be built or fails its probes."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence

from edge.arrays import Size
from edge.bundle.manifest import ModelVariant
from edge.errors import EdgeError
from edge.inference.backend import InferenceBackend

log = logging.getLogger(__name__)


class VariantFallback:
    """Opens one network for each input size, from the first of `variants` that works."""

    def __init__(
        self,
        variants: Sequence[ModelVariant],
        open_variant: Callable[[ModelVariant, Size], InferenceBackend],
    ) -> None:
        self._variants = list(variants)
        self._open_variant = open_variant
        self._networks: dict[Size, InferenceBackend] = {}
        self._lock = threading.Lock()
        self.reason: str | None = None  # why the first variant is not in use

    @property
    def precision(self) -> str:
        return self._variants[0].precision

    def get_network(self, size: Size) -> InferenceBackend:
        """Thread-safe. If every variant raises EdgeError, raise the first variant's."""
        with self._lock:
            if size not in self._networks:
                self._networks[size] = self._open_first_working_variant(size)
            return self._networks[size]

    def _open_first_working_variant(self, size: Size) -> InferenceBackend:
        errors: dict[str, EdgeError] = {}
        for variant in self._variants:
            try:
                network = self._open_variant(variant, size)
            except EdgeError as error:
                errors[variant.precision] = error
                continue
            if errors:
                self._variants = self._variants[len(errors) :]
                self.reason = "; ".join(f"{name} failed: {error}" for name, error in errors.items())
                log.warning("Running %s, because %s", self.precision, self.reason)
            return network
        raise errors[self.precision]
