"""Evidence by class and verdicts, made without an image or a network."""

import numpy as np

from edge.control.events import ClassEvidence, SecondStageVerdict
from edge.perception.symptoms import AREA_DTYPE, DiseaseClasses, create_symptoms

CLASSES = DiseaseClasses(("blight", "mold", "virus"), ("blight", "mold"), 4, 0.6)
SHAPE = (2, 20)  # sections and slices
COVER = 0.5


def create_class_symptoms(areas, **probabilities):
    """`areas` broadcasts to SHAPE."""
    areas = np.broadcast_to(areas, SHAPE).ravel()
    indices = np.flatnonzero(areas)
    values = np.array([probabilities.get(name, 0) for name in CLASSES.names])
    return create_symptoms(CLASSES, indices, areas[indices], values)


def create_class_evidence(at_s, captured_s, areas=0.0, **probabilities):
    canopy = np.full((*SHAPE, 2), (COVER, 0), AREA_DTYPE)
    symptoms = create_class_symptoms(areas, **probabilities)
    return ClassEvidence(at_s, "left", captured_s, canopy, symptoms)


def create_verdict(
    at_s, captured_s, area=0.0, examined=1.0, uncertain=0.0, replaced=0.0, **probabilities
):
    """A verdict on the whole view. `examined` is its fraction of the first stage's evidence."""
    canopy = np.full((*SHAPE, 5), (COVER, uncertain * COVER, examined, 1, replaced), AREA_DTYPE)
    return SecondStageVerdict(
        at_s, "left", captured_s, canopy, create_class_symptoms(area, **probabilities)
    )
