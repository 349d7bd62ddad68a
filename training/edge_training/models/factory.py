"""Create the network that a recipe names."""

from __future__ import annotations

from typing import Any

from edge_training.models.dense import TimmClassifier, TimmSegmenter
from edge_training.models.ensemble import EnsembleClassifier
from edge_training.models.mobile import MobileClassifier, MobileSegmenter
from edge_training.models.site_adapter import SiteSegmenter
from edge_training.recipe import NetworkSettings


def create_model(
    settings: NetworkSettings, class_count: int, pretrained: bool, freeze_stem: bool = False
) -> Any:
    """Create a network from NHWC BGR images to a dict of NCHW outputs.

    `class_count` is the number of mask channels for segmentation. A classifier has a linear
    `head` on its `features`.
    """
    if settings.site_count:
        base_settings = settings.model_copy(update={"site_count": 0})
        base = create_model(base_settings, class_count, pretrained, freeze_stem)
        return SiteSegmenter(base, settings.site_count)
    is_segmentation = settings.task == "segmentation"
    if settings.backbone and settings.companion:
        return EnsembleClassifier(settings.backbone, settings.sides[-1], class_count, pretrained)
    if settings.backbone:
        timm_network = TimmSegmenter if is_segmentation else TimmClassifier
        return timm_network(settings.backbone, settings.sides[-1], class_count, pretrained)
    if settings.network == "mobilenet":
        mobile_network = MobileSegmenter if is_segmentation else MobileClassifier
        return mobile_network(class_count, pretrained, freeze_stem)
    from edge_training.research.factory import create_published_model

    return create_published_model(settings, class_count, pretrained)
