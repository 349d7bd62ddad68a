"""Describe a searched network's architecture and its four morphisms, without importing torch."""

from __future__ import annotations

from typing import Literal, NamedTuple

from numpy.random import Generator
from pydantic import Field, model_validator

from edge.files.toml import StrictModel

MAX_WIDTH = 1024
MAX_LAYERS = 24


class LayerSpec(StrictModel):
    """ReLU, batch normalisation, a 3×3 convolution, incoming skips and optional max pooling."""

    width: int = Field(ge=1, le=MAX_WIDTH)
    pool: bool = False


class SkipConnection(StrictModel):
    kind: Literal["add", "concat"]
    start: int = Field(ge=0, description="The layer whose output it carries.")
    end: int = Field(description="The later layer whose convolution it joins.")


class Morphism(NamedTuple):
    kind: Literal["deeper", "wider", "add", "concat"]
    layer_index: int  # the layer to follow, to widen (the dense one is last), or to start from
    end: int = 0

    def __str__(self) -> str:
        start = f"{self.kind}:{self.layer_index}"
        return f"{start}>{self.end}" if self.end else start


class Architecture(StrictModel):
    layers: tuple[LayerSpec, ...] = Field(min_length=1, max_length=MAX_LAYERS)
    skips: tuple[SkipConnection, ...] = ()
    dense: int = Field(64, ge=1, le=MAX_WIDTH)

    @model_validator(mode="after")
    def _validate_skip_direction(self) -> Architecture:
        if not all(skip.start < skip.end < len(self.layers) for skip in self.skips):
            raise ValueError("each skip needs start < end < the number of layers")
        return self

    @classmethod
    def create_seed(cls, width: int = 64) -> Architecture:
        return cls(layers=(LayerSpec(width=width, pool=True),) * 3)

    def list_morphs(self) -> list[Morphism]:
        layer_count = len(self.layers)
        widths = [*(layer.width for layer in self.layers), self.dense]
        connected_pairs = {(skip.start, skip.end) for skip in self.skips}
        free_pairs = [
            (start, end)
            for end in range(layer_count)
            for start in range(end)
            if (start, end) not in connected_pairs
        ]
        insertion_indices = range(layer_count) if layer_count < MAX_LAYERS else ()
        return [
            *(Morphism("deeper", index) for index in insertion_indices),
            *(
                Morphism("wider", index)
                for index, width in enumerate(widths)
                if 2 * width <= MAX_WIDTH
            ),
            *(Morphism("add", *pair) for pair in free_pairs),
            *(Morphism("concat", *pair) for pair in free_pairs),
        ]

    def sample_morph(self, rng: Generator) -> Morphism:
        """Draw a kind of morphism uniformly, then one morphism of that kind."""
        morphs = self.list_morphs()
        kind = rng.choice(sorted({morph.kind for morph in morphs}))
        morphs = [morph for morph in morphs if morph.kind == kind]
        return morphs[rng.integers(len(morphs))]

    def apply_morph(self, morph: Morphism) -> Architecture:
        layers = list(self.layers)
        skips = list(self.skips)
        dense = self.dense
        layer_index = morph.layer_index
        match morph.kind:
            case "deeper":
                layers.insert(layer_index + 1, LayerSpec(width=layers[layer_index].width))
                skips = [
                    SkipConnection(
                        kind=skip.kind,
                        start=skip.start + (skip.start > layer_index),
                        end=skip.end + (skip.end > layer_index),
                    )
                    for skip in skips
                ]
            case "wider" if layer_index == len(layers):
                dense *= 2
            case "wider":
                layers[layer_index] = LayerSpec(
                    width=2 * layers[layer_index].width, pool=layers[layer_index].pool
                )
            case "add" | "concat":
                skips.append(SkipConnection(kind=morph.kind, start=layer_index, end=morph.end))
        return Architecture(layers=tuple(layers), skips=tuple(skips), dense=dense)

    def count_multiplications(self) -> float:
        """Estimate the multiplications for each input pixel."""
        total = 0.0
        input_channels = 3
        relative_area = 1.0
        for index, layer in enumerate(self.layers):
            skip_channels = sum(
                self.layers[skip.start].width + layer.width
                for skip in self.skips
                if skip.end == index
            )
            total += (
                relative_area * layer.width * (9 * input_channels + skip_channels + 60)
            )  # memory traffic counts too
            input_channels = layer.width
            if layer.pool:
                relative_area /= 4
        return total

    def __str__(self) -> str:
        layers = " ".join(
            f"{layer.width}p" if layer.pool else str(layer.width) for layer in self.layers
        )
        skips = "".join(f" {skip.kind}:{skip.start}>{skip.end}" for skip in self.skips)
        return f"{layers} d{self.dense}{skips}"
