"""The samples that a head is fitted to, and a head fitted from scratch."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edge.arrays import Array, normalize_rows
from edge.inference.model import Head
from edge_calibration.few_shot import ridge
from edge_calibration.model.temperature import UNSURE_BELOW, fit_temperature

# A new class accepts this fraction of the median cosine between a sample and the rest of its class.
SIMILARITY_FRACTION = 0.5


@dataclass(frozen=True)
class FeatureSamples:
    """Pooled features: `labelled` (N, D) with class indices `labels` (N,), `unlabelled` (U, D)."""

    labelled: Array
    labels: Array
    unlabelled: Array

    def select_labelled(self, mask: Array) -> FeatureSamples:
        return FeatureSamples(self.labelled[mask], self.labels[mask], self.unlabelled)


@dataclass(frozen=True)
class FittedHead:
    head: Head
    pseudo_indices: Array  # into FeatureSamples.unlabelled; within a class, by falling margin
    pseudo_labels: Array


def predict_labels(head: Head, features: Array) -> Array:
    return head.select_labels(head.compute_logits(features))


def count_correct(scores: Array, labels: Array) -> int:
    return int((scores.argmax(axis=1) == labels).sum())


def fit_new_head(samples: FeatureSamples) -> FittedHead:
    """Fit a head with only the classes in `samples`. Drop pseudo-labels that lower its accuracy."""
    labels = samples.labels
    has_peers = np.bincount(labels)[labels] > 1
    centre, fit = ridge.fit_new_task(samples.labelled, labels, samples.unlabelled)
    _, supervised_fit = ridge.fit_new_task(samples.labelled, labels, samples.unlabelled[:0])
    fit = max(
        (fit, supervised_fit),
        key=lambda candidate: count_correct(candidate.leave_one_out[has_peers], labels[has_peers]),
    )
    temperature = 1.0  # the minimum: so few samples cannot justify more confidence
    if has_peers.any():
        logits = ridge.LOGIT_SCALE * fit.leave_one_out[has_peers]
        temperature = max(fit_temperature([(logits, labels[has_peers])]), temperature)
    weight = (ridge.LOGIT_SCALE * fit.weight).astype(np.float32)
    head = Head(
        temperature=np.array(temperature, np.float32),
        unsure_below=np.array(UNSURE_BELOW, np.float32),
        weight=weight[:-1],
        bias=weight[-1] * np.float32(ridge.BIAS_FEATURE),
        centre=centre.astype(np.float32),
    )
    return FittedHead(update_prototypes(head, samples, 0), fit.pseudo_indices, fit.pseudo_labels)


def update_prototypes(head: Head, samples: FeatureSamples, old_class_count: int) -> Head:
    """Make old classes accept `samples` as in distribution, and give new classes a prototype."""
    assert head.weight is not None
    feature_count, class_count = head.weight.shape
    prototypes = np.zeros((class_count, feature_count), np.float32)
    min_similarities = np.full(class_count, -1, np.float32)
    if head.prototypes is not None:
        prototypes[:old_class_count] = head.prototypes
        min_similarities[:old_class_count] = head.min_similarity
    unit_inputs = normalize_rows(head.prepare_inputs(samples.labelled))
    for label in np.unique(samples.labels):
        members = unit_inputs[samples.labels == label]
        if label < old_class_count:
            lowest = (members @ prototypes[label]).min()
            min_similarities[label] = min(min_similarities[label], lowest)
            continue
        total = members.sum(axis=0)
        prototypes[label] = normalize_rows(total)
        peer_similarities = (members * normalize_rows(total - members)).sum(axis=1)
        min_similarities[label] = SIMILARITY_FRACTION * np.median(peer_similarities)
    return replace(head, prototypes=prototypes, min_similarity=min_similarities)
