"""Select the images that are worth labelling: those nearest K-means centres (Yan et al. 2024)."""

from __future__ import annotations

import numpy as np

from edge.arrays import Array, normalize_rows


def cluster_embeddings(embeddings: Array, cluster_count: int, seed: int = 0) -> tuple[Array, Array]:
    """Return each image's cluster index, and its distance from that cluster's centre."""
    from sklearn.cluster import KMeans

    points = normalize_rows(embeddings)
    cluster_count = min(cluster_count, len(np.unique(points, axis=0)))
    distances = KMeans(cluster_count, n_init=3, random_state=seed).fit_transform(points)
    return distances.argmin(axis=1), distances.min(axis=1)


def select_images(
    embeddings: Array, image_count: int, cluster_count: int, seed: int = 0
) -> tuple[Array, Array]:
    """Return the indices of `image_count` images, spread over the clusters, and all clusters.

    The paper uses one cluster for each class. With one for each selected image, the selection
    also covers the variation within classes.
    """
    clusters, distances = cluster_embeddings(embeddings, cluster_count, seed)
    order = np.lexsort((distances, clusters))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(clusters[order], clusters[order])
    return np.lexsort((distances, ranks))[:image_count], clusters
