"""The schema of `manifest.json`. Field names are the stored keys: a rename needs a migration."""

from __future__ import annotations

from datetime import datetime
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, StringConstraints, model_validator

from edge.arrays import Size
from edge.bundle import agronomy
from edge.files.toml import StrictModel

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
HEAD_FILE = "head.npz"
PROBES_FILE = "probes.npz"
FOREST_FILE = "forest.npz"
CLASS_STATISTICS_FILE = "memory.npz"
SIMILARITY_FILE = "similarity.npz"
LEAF_DETECTOR_FILE = "leaf_detector.npz"
HOLDOUT_FILE = "holdout.npz"
TRAINING_IMAGES_FILE = "training_images.npz"
WEIGHTS_FILE = "weights.safetensors"
SECOND_STAGE = "second_stage"  # the subdirectory that holds an embedded bundle
INPUT_NAME = "image"  # every graph's only input: uint8, batch × height × width × BGR

Task = Literal["segmentation", "classification"]
Runtime = Literal["onnxruntime", "tensorrt"]
Precision = Literal["int8", "fp16", "fp32"]
Method = Literal["network", "paper"]
Role = Literal["mask", "scores", "features"]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
CropName = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1, max_length=64)
]
Fraction = Annotated[float, Field(ge=0, le=1)]
ImageDimension = Annotated[int, Field(ge=1, le=4096)]
Accuracy = dict[str, dict[str, float]]  # by dataset, then by metric

# Formats 1 and 2 named each task after the crop of its starter.
STARTER_CROP_BY_TASK: dict[Task, str] = {"segmentation": "grape", "classification": "tomato"}


class InputSpec(StrictModel):
    """The network's input sizes, as (height, width), and how a photo is presented to it."""

    photo: tuple[ImageDimension, ImageDimension]
    frame: tuple[ImageDimension, ImageDimension]
    portrait_frame: tuple[ImageDimension, ImageDimension]
    poses: int = Field(1, ge=1, le=8, description="Rotations and flips averaged for a photo.")
    canonical_pose: bool = Field(False, description="Turn a photo one way, even with one pose.")
    leaf_passes: Literal[1, 2] = Field(
        2, description="2 grades a leaf on a brightness-normalized crop; 1, on the whole photo."
    )

    def get_frame_input_size(self, shape: tuple[int, ...]) -> Size:
        """Return the input size for a camera frame of `shape`."""
        return self.portrait_frame if shape[0] > shape[1] else self.frame

    @property
    def sizes(self) -> list[Size]:
        return list(dict.fromkeys([self.photo, self.frame, self.portrait_frame]))


class Thresholds(StrictModel):
    leaf: Fraction = Field(0.5, description="Probability from which a cell is leaf or foliage.")
    least_leaf: Fraction = Field(0.02, description="Leaf area below which a photo has no leaf.")
    symptom_floor: float = Field(0.05, ge=0, lt=0.3, description="Lower probabilities are noise.")
    lesion_full: float = Field(0.95, ge=0.3, le=1, description="From this a cell is all lesion.")
    healthy_pct: float = Field(1.0, ge=0, description="Severity up to this is noise: grade 0.")
    other_pct: float = Field(3.0, ge=0, description="Other symptoms above this give `unsure`,")
    other_ratio: float = Field(0.5, ge=0, description="if also above this ratio to the severity.")
    diseased_above: float = Field(
        1.0, ge=0.5, le=1, description="A higher sum of the diseases overrules a healthy label."
    )
    disease_pct: float = Field(2.0, gt=0, le=100, description="Severity that raises the rate.")
    max_rate_pct: float = Field(25.0, gt=0, le=100, description="Severity of the highest rate.")


class GradeScale(StrictModel):
    """Severity bands. The default is GB/T 17980.122-2004."""

    name: str = "gbt"
    grades: tuple[int, ...] = Field((0, 1, 3, 5, 7, 9), description="The first is for no lesions.")
    edges_pct: tuple[float, ...] = Field(
        (5, 25, 50, 75), description="Inclusive upper bounds of all grades but the first and last."
    )

    @model_validator(mode="after")
    def _check_edges(self) -> GradeScale:
        if len(self.grades) != len(self.edges_pct) + 2:
            raise ValueError(
                f"{len(self.edges_pct)} edges_pct need {len(self.edges_pct) + 2} grades, "
                f"got {len(self.grades)}"
            )
        if any(lower >= upper for lower, upper in pairwise((0, *self.edges_pct, 100))):
            raise ValueError(f"edges_pct must increase between 0 and 100, got {self.edges_pct}")
        return self


class ModelVariant(StrictModel):
    precision: Precision
    runtimes: list[Runtime]
    file: FileName
    weights_file: FileName | None = Field(None, description="Initializers that variants share.")
    probe_tolerance: float = Field(gt=0, description="Relative error allowed on the probes.")
    accuracy: Accuracy = {}
    float_layers: list[str] = Field([], description="Excluded from INT8 to keep its accuracy.")

    @property
    def graph_files(self) -> list[str]:
        return [self.file, self.weights_file] if self.weights_file else [self.file]


class TrainingSet(StrictModel):
    name: str
    credit: str
    licence: str


class StageReference(StrictModel):
    """The bundle in the subdirectory SECOND_STAGE or, if there is none, the starter `name`."""

    name: str = Field(max_length=255)
    sha256: str = Field(description="Of its manifest, so that one hash covers both stages.")


class Manifest(StrictModel):
    """Omitted `healthy_classes`, `lesion_channels`, `default_treats` and rate thresholds are
    derived from the task and the names of the classes and channels.
    """

    format_version: Literal[3] = 3
    name: str = Field("", max_length=255, description="By default the bundle's file name.")
    created: datetime | None = Field(None, description="Unknown for formats 1 and 2.")
    edge_version: str | None = Field(None, description="The release that wrote the bundle.")
    parent_sha256: str | None = Field(None, description="Of the bundle that this one came from.")
    task: Task
    crop: CropName
    classes: list[str] = Field(description="The outputs of `scores`, or of the head.")
    healthy_classes: list[str] = []
    lesion_channels: dict[str, str] = Field({}, description="The disease of each lesion channel.")
    default_treats: list[str] = Field([], description="For a product that has no `treats`.")
    grade_scale: GradeScale = GradeScale()
    inputs: InputSpec
    outputs: dict[Role, list[str]] = Field(description="The channel names of each output.")
    method: Method = Field("network", description="What finds the lesions in a leaf's photo.")
    thresholds: Thresholds = Thresholds()
    architecture: dict[str, JsonValue] = Field({}, description="For `edge train --start`.")
    second_stage: StageReference | None = Field(None, description="For crops and photos.")
    variants: list[ModelVariant] = []
    files: dict[FileName, str] = Field({}, description="The SHA-256 of each file.")
    training_data: list[TrainingSet] = []

    @model_validator(mode="wrap")
    @classmethod
    def _derive_omitted_keys(cls, fields: Any, validate: Any) -> Manifest:
        manifest: Manifest = validate(fields)
        derived = agronomy.derive_class_keys(manifest.classes)
        if manifest.task == "segmentation":
            derived["lesion_channels"] = manifest.lesion_channels or (
                agronomy.derive_lesion_channels(manifest.crop, manifest.outputs.get("mask", []))
            )
            derived["default_treats"] = list(dict.fromkeys(derived["lesion_channels"].values()))
        omitted = {key: derived[key] for key in derived.keys() - manifest.model_fields_set}
        omitted["thresholds"] = Thresholds.model_validate(
            agronomy.RATE_THRESHOLDS_BY_TASK[manifest.task]
            | manifest.thresholds.model_dump(exclude_unset=True)
        )
        vars(manifest).update(omitted)  # the model is frozen once it is validated
        manifest._check_references()
        return manifest

    def _check_references(self) -> None:
        for variant in self.variants:
            for name in variant.graph_files:
                if name not in self.files:
                    raise ValueError(f"files has no SHA-256 for {name}")
        for key, names, allowed_names in (
            ("healthy_classes", self.healthy_classes, self.classes),
            ("lesion_channels", list(self.lesion_channels), self.outputs.get("mask", [])),
            ("default_treats", self.default_treats, self.diseases),
        ):
            if unknown_names := [name for name in names if name not in allowed_names]:
                raise ValueError(f"{key} names {unknown_names}; expected some of {allowed_names}")

    @property
    def diseases(self) -> list[str]:
        """The names that a product's `treats` may list."""
        if self.task == "segmentation":
            return list(dict.fromkeys(self.lesion_channels.values()))
        return [name for name in self.classes if name not in self.healthy_classes]

    def get_channel_index(self, name: str) -> int | None:
        """Return the index of the mask channel `name`, or None if the mask lacks it."""
        names = self.outputs.get("mask", [])
        return names.index(name) if name in names else None

    def supports_crop(self, crop: str) -> bool:
        """Return whether a config with this `crop` may run the bundle.

        Formats 1 and 2 did not record the crop, so they also serve any crop that has no starter.
        """
        crop_is_recorded = self.edge_version is not None
        return crop == self.crop or not (crop_is_recorded or crop in STARTER_CROP_BY_TASK.values())

    def copy_with(self, **changes: Any) -> Manifest:
        """Return a validated copy. The role of a newly added class is derived from its name."""
        fields = self.model_dump()
        if classes := changes.get("classes"):
            added = agronomy.derive_class_keys(
                [name for name in classes if name not in self.classes]
            )
            for key, added_names in added.items():
                fields[key] = [name for name in classes if name in (*fields[key], *added_names)]
        return Manifest.model_validate(fields | changes)
