"""The recipe: what a run trains, on which sets, and for how long. Field names are stored keys."""

from __future__ import annotations

from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, ValidationError, model_validator

from edge.bundle.manifest import STARTER_CROP_BY_TASK, CropName, Task
from edge.datasets import indexing
from edge.errors import EdgeError, format_validation_error
from edge.files.toml import StrictModel, read_toml
from edge_training.research.search.architecture import Architecture

RECIPES = Path(__file__).parent / "recipes"
MAX_SITE_COUNT = 16
ImageSize = Annotated[int, Field(ge=64, le=2048)]
NetworkName = Literal[
    "mobilenet",
    "timm",
    "hrnet_w18_small",
    "hrnet_w48",
    "wrn_28_2",
    "resnet12",
    "resnet50",
    "sresnet",
    "searched",
]
Kind = Literal[
    "leaves",
    "picked_leaves",
    "diseased_leaves",
    "other_plants",
    "other_leaves",
    "other_diseases",
    "unlabelled",
    "scenes",
    "masked",
    "labelled",
    "diseased_canopy",
    "healthy_frames",
    "drive",
    "frames",
    "no_leaf",
    "drawn",
]
KIND_DESCRIPTIONS: dict[Kind, str] = {
    "leaves": "Class directories, one leaf a photo. For segmentation, leaves without its disease.",
    "picked_leaves": "As `leaves`, on a plain background that training replaces.",
    "diseased_leaves": "Segmentation: class directories of diseased leaves, without masks.",
    "other_plants": "Classification: picked leaves that belong to none of the classes.",
    "other_leaves": "Classification: field photos of other plants.",
    "other_diseases": (
        "Classification: field photos of the crop with a disease outside the classes."
    ),
    "unlabelled": "Classification: unlabelled photos of the crop's leaves, for FixMatch.",
    "scenes": "Classification: class directories of whole plants, with `leaf_boxes.csv`.",
    "masked": "Masks of leaves with lesions, or of a healthy canopy's foliage.",
    "labelled": "Segmentation: masks from `edge label`. The teacher labels the rest.",
    "diseased_canopy": "Segmentation: frames with masks, in which 1 is plant and 2 is lesion.",
    "healthy_frames": "Frames or a video with no evident disease, without masks.",
    "drive": "Segmentation: such a video from a side camera. Parallax labels the far rows.",
    "frames": "Frames or a video without labels, for the teacher or self-training to label.",
    "no_leaf": "Photos without leaves. Drawn scenes are used if there are none.",
    "drawn": "Segmentation: drawn vine rows. Needs no files.",
}
SINGLE_LEAF_KINDS = ("leaves", "picked_leaves")
CLASS_KINDS = (
    *SINGLE_LEAF_KINDS,
    "diseased_leaves",
    "other_plants",
    "other_leaves",
    "other_diseases",
    "scenes",
)


class ImageSet(StrictModel):
    """A set of training images."""

    kind: Kind = Field(
        description="What the set contains, and what its labels mean.",
        json_schema_extra={
            "enumDescriptions": [KIND_DESCRIPTIONS[kind] for kind in get_args(Kind)]
        },
    )
    path: str = Field(".", description="Relative to DATA. Its `train` split is used if it has one.")
    classes: str = Field("*", description="A glob pattern for the class directories to use.")
    exclude: list[str] = Field([], description="Glob patterns for `class/file` to leave out.")
    frames: tuple[int, int, int] | None = Field(
        None, description="The frames of a video to use: start, stop and step."
    )
    measured: bool = Field(True, description="Whether its `val` split counts in validation.")
    share: float = Field(1.0, gt=0, description="How often it is drawn, relative to other sets.")
    label_noise: float = Field(
        0, ge=0, lt=1, description="The fraction of its diseased photos with the wrong disease."
    )
    credit: str = Field("", description="The set's authors, for the bundle's manifest.")
    licence: str = Field("not stated", description="The set's licence, for the bundle's manifest.")

    def includes_file(self, path: Path, label: str | None = None) -> bool:
        """Apply `classes` and `exclude`. `label` defaults to the name of the file's directory."""
        label = label or path.parent.name
        is_excluded = any(fnmatch(f"{label}/{path.name}", pattern) for pattern in self.exclude)
        return fnmatch(label, self.classes) and not is_excluded

    def find_training_directory(self, data_directory: Path) -> Path:
        root = data_directory / self.path
        if root.resolve().name.lower() == "test":
            raise EdgeError(f"{root}: a test split, which no model may be fitted on")
        splits = indexing.find_splits(root)
        if splits and "train" not in splits:
            raise EdgeError(f"{root}: has {' and '.join(splits)}, but no train directory")
        return splits.get("train", root)


class TeacherSettings(StrictModel):
    """A model to distil from."""

    model: str = Field(
        "vit_small_patch14_dinov2.lvd142m", description="A timm model, a run or a bundle."
    )
    side: ImageSize = Field(168, description="The size in pixels at which it sees each sample.")
    online: bool = Field(
        False,
        description="Run it on every sample, for dense targets. Otherwise it sees each image "
        "once, which suits a CPU: a timm model embeds it, and a run or bundle fills in its labels.",
    )
    weight: float = Field(1.0, ge=0, description="The weight of the loss on its features.")
    output_weight: float = Field(
        1.0, ge=0, description="The weight of the loss on its masks and classes."
    )
    on_labels: bool = Field(True, description="Whether it also counts where a label exists.")
    guesses: bool = Field(
        True, description="Whether its embeddings contribute to FixMatch's pseudo-labels."
    )

    @property
    def is_timm_model(self) -> bool:
        """Whether `model` names a timm model, which has features only, and no run or bundle."""
        import timm  # takes seconds, and reading a recipe does not need it

        return timm.is_model(self.model)


class FixMatch(StrictModel):
    """Semi-supervised learning from the `unlabelled` sets."""

    batch: int = Field(ge=1, description="Unlabelled photos in each step.")
    adaptive: bool = Field(
        True, description="Use Yan et al.'s adaptive thresholds, instead of 0.95 for every class."
    )
    weight: float = Field(1.0, ge=0, description="The weight of the loss on unlabelled photos.")


class NetworkSettings(StrictModel):
    """The keys that are needed to rebuild a network. A bundle stores them too."""

    task: Task = Field(description="What the network predicts.")
    crop: CropName = Field(description="The crop that the bundle will name.")
    network: NetworkName = Field(
        "mobilenet",
        description="Setting `backbone` selects `timm`. All but `mobilenet` and `timm` are the "
        "papers' networks.",
    )
    backbone: str | None = Field(None, description='The timm model, for network = "timm".')
    companion: str | None = Field(
        None,
        description="A mobilenet classifier (starter, bundle or run) with the same classes. It "
        "becomes part of a timm classifier, and its logits are blended in at each check. "
        "With `start`, the parent's stays blended in throughout, unless `refit_head` is set.",
    )
    width: float = Field(1.0, gt=0, le=1, description="Narrows a published network for a CPU.")
    architecture: Architecture | None = Field(
        None, description="The result of `edge search`, for the network `searched`."
    )
    grey: bool = Field(False, description="Convert the input to greyscale.")
    sides: list[ImageSize] = Field(
        min_length=1,
        description="Crop sizes, each for an equal part of the run. The last is the photo size.",
    )
    frame: tuple[ImageSize, ImageSize] = Field((320, 512), description="Input height and width.")
    site_count: int = Field(
        0,
        ge=0,
        le=MAX_SITE_COUNT,
        description="A segmenter's site adapters: one more than `start` has, and only the new one "
        "is trained. With 0, all layers are trained.",
    )

    @property
    def is_dense(self) -> bool:
        """Whether the network takes frames and finds foliage; the papers' networks do neither."""
        return self.network in ("mobilenet", "timm")

    @property
    def output_stride(self) -> int:
        if self.task == "segmentation":
            return 4
        return 16 if self.network == "timm" else 32


class Recipe(NetworkSettings):
    version: Literal[2] = Field(2, description="The version of the recipe format.")
    steps: int = Field(2000, ge=1, description="The number of optimizer steps.")
    batch: int = Field(ge=4, multiple_of=4, description="Samples in each step; a multiple of 4.")
    optimiser: Literal["adamw", "adam", "sgd", "nesterov"] = Field(
        "adamw", description="`sgd` and `nesterov` use a momentum of 0.9."
    )
    schedule: Literal["cosine", "constant", "steps"] = Field(
        "cosine",
        description="The learning rate's decay after warm-up. `steps` divides it by 10 after each "
        "quarter of the run.",
    )
    learning_rate: float = Field(2e-3, gt=0, description="The peak learning rate.")
    pretrained_learning_rate: float = Field(
        4e-4, gt=0, description="The peak learning rate of the backbone's pretrained weights."
    )
    layer_decay: float = Field(
        1, gt=0, le=1, description="A transformer block's learning rate over the next block's."
    )
    freeze_stem: bool = Field(
        True,
        description="Freeze a pretrained mobilenet's first layers, which take a third of a step's "
        "time.",
    )
    frozen_blocks: int = Field(
        0, ge=0, description="A ViT's first blocks that are not trained, which saves CPU time."
    )
    refit_head: bool = Field(
        False, description="Refit a classifier's head on all training photos, at each check."
    )
    replay: float = Field(
        0,
        ge=0,
        description="Above 0, only a classifier's heads are trained. This weights the loss "
        "that keeps the classes of `start`, on features drawn from that bundle's statistics.",
    )
    freeze_batch_norm: bool = Field(
        False, description="Keep the batch normalization statistics, which suits a small set."
    )
    weight_decay: float = Field(
        0.05, ge=0, description="Applied to weights, not to biases or normalization layers."
    )
    ema_decay: float = Field(0, ge=0, lt=1, description="Above 0, averaged weights are exported.")
    self_training: float = Field(
        0, ge=0, description="Weight of the averaged network's confident labels where none exist."
    )
    seed: int = Field(0, ge=0, description="The random seed.")
    pretrained: bool = Field(True, description="Start from the backbone's pretrained weights.")
    start: Path | None = Field(None, description="A run or bundle whose weights to start from.")
    augment: Literal["field", "plain"] = Field(
        "field",
        description="`field` varies light, blur and backgrounds. `plain` only flips, shifts and "
        "rotates slightly.",
    )
    balance: float = Field(
        0.5,
        ge=0,
        le=1,
        description="0 samples classes by their frequency, and 1 samples them equally.",
    )
    sigmoid: bool = Field(False, description="Binary cross-entropy for each class, not softmax.")
    smoothing: float = Field(0.08, ge=0, lt=1, description="Label smoothing, for classification.")
    focal_gamma: float = Field(
        0,
        ge=0,
        description="The focal loss's exponent. Above 0, rare classes also get more weight.",
    )
    separation: float = Field(0, ge=0, description="λ of the penalty on close class means.")
    fixmatch: FixMatch | None = None
    teacher: TeacherSettings | None = None
    checks: int = Field(5, ge=1, description="How many times the run is validated.")
    patience: int | None = Field(
        None, ge=1, description="Stop after this many validation checks with no improvement."
    )
    sets: list[ImageSet] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _complete_keys(cls, fields: Any) -> Any:
        """Apply `extends`, migrate version 1, whose `task` was a crop, and derive defaults."""
        if not isinstance(fields, dict):
            return fields
        fields = dict(fields)
        if base_name := fields.pop("extends", None):
            if base_name not in (built_in_names := [path.stem for path in RECIPES.glob("*.toml")]):
                raise ValueError(
                    f"extends must be one of {sorted(built_in_names)}, got {base_name!r}"
                )
            fields = dict(find_recipe(base_name)) | fields
        if fields.get("version") == 1:
            fields["version"] = 2
        for task, crop in STARTER_CROP_BY_TASK.items():
            if fields.get("task") in (task, crop):
                fields["task"] = task
                fields.setdefault("crop", crop)
        if fields.get("backbone") and fields.get("network", "mobilenet") == "mobilenet":
            fields["network"] = "timm"
        return fields

    @model_validator(mode="after")
    def _check_combinations(self) -> Recipe:
        is_segmentation = self.task == "segmentation"
        if (self.network == "timm") != bool(self.backbone):
            raise ValueError(f'backbone goes with network = "timm", got {self.network!r}')
        if not self.is_dense and self.network.startswith("hrnet") != is_segmentation:
            raise ValueError(f"the network {self.network} cannot do the task {self.task}")
        if is_segmentation or self.is_dense:
            if any(size % 32 for size in (*self.sides, *self.frame)):
                raise ValueError(f"sides and frame must be multiples of 32 for {self.network}")
            if self.grey:
                raise ValueError(f"{self.network} cannot be grey")
        elif self.augment == "field":
            raise ValueError(f'{self.network} finds no leaves, so it needs augment = "plain"')
        if self.site_count and not (is_segmentation and self.is_dense and self.start):
            raise ValueError("site_count needs a mobilenet or timm segmenter, and `start`")
        if self.companion and (is_segmentation or not self.backbone):
            raise ValueError("companion needs a classifier with a timm backbone")
        if self.refit_head and (is_segmentation or not self.is_dense or self.sigmoid):
            raise ValueError("refit_head needs a mobilenet or timm classifier, without sigmoid")
        if self.replay and (
            is_segmentation or self.refit_head or not (self.is_dense and self.start)
        ):
            raise ValueError(
                "replay needs `start`, a mobilenet or timm classifier, and no refit_head"
            )
        if self.fixmatch and is_segmentation:
            raise ValueError("fixmatch is for classes")
        if self.fixmatch and self.fixmatch.adaptive and (not self.teacher or self.teacher.online):
            raise ValueError("adaptive thresholds cluster the embeddings of a cached [teacher]")
        if self.self_training and not self.ema_decay:
            raise ValueError("self_training needs ema_decay, such as 0.995")
        if not self.is_dense and (self.self_training or (self.teacher and self.teacher.online)):
            raise ValueError(f"{self.network} cannot use self_training or an online teacher")
        return self

    def get_image_size(self, step: int) -> int:
        return self.sides[step * len(self.sides) // self.steps]

    def copy_with_overrides(self, **overrides: object) -> Recipe:
        """Return a validated copy. An override of None is ignored."""
        fields = {name: value for name, value in overrides.items() if value is not None}
        try:
            return Recipe.model_validate(dict(self) | fields)
        except ValidationError as error:
            raise EdgeError(format_validation_error(error)) from error


def find_recipe(name: str) -> Recipe:
    """Read a built-in recipe by name, or the user's by path. A crop's name means its nano."""
    paths = {path.stem: path for path in RECIPES.glob("*.toml")}
    return read_toml(paths.get(name) or paths.get(f"{name}-nano") or Path(name), Recipe)
