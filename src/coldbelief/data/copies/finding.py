"""Copies and near-copies among images, found from their fingerprints.

Images that come close by spectrum, by palette or by the patterns of their spots are proposed, a fixed number for
each image, and a proposed pair is joined only if its spectra are all but equal or its spots line up.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from coldbelief.data.copies.alignment import MIN_SPOTS, spots_line_up
from coldbelief.data.copies.fingerprints import RECORD, unit

_N_SPECTRUM_HASHES = 12
_N_PALETTE_NEIGHBOURS = 6
_N_ROUNDS, _N_HASHES, _N_HASHED_SPOTS = 4, 3, 48
_MIN_CORRELATION = 0.96  # Of spectra. Among 4,000 handwritten digits, the most alike pair has 0.945.
_MIN_VOTING_CORRELATION = 0.85  # Of patterns.


def find_copies(fingerprints: np.ndarray) -> np.ndarray:
    """Return a cluster number, from 0, for each row of fingerprints. A copy of a copy is in the same cluster."""
    return _search(fingerprints, np.arange(len(fingerprints)))


def copies_of(fingerprints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Mark each image that is a copy of a known one, or a copy of such a copy."""
    # The known images start in one cluster, so they are never compared with each other.
    start = np.r_[np.zeros(len(known), int), 1 : len(fingerprints) + 1]
    clusters = _search(np.concatenate([known, fingerprints]), start)
    return np.isin(clusters[len(known) :], clusters[: len(known)])


def _search(fingerprints: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Join those of the given clusters that hold copies of each other."""
    if len(fingerprints) < 2:
        return clusters
    records, rng = np.ascontiguousarray(fingerprints).view(RECORD)[:, 0], np.random.default_rng(0)
    _, distinct, twins = np.unique(records["digest"], return_index=True, return_inverse=True)
    clusters = joined(clusters, np.c_[np.arange(len(records)), distinct[twins]])

    for _ in range(_N_SPECTRUM_HASHES):
        pairs, correlations = _neighbours(records["spectrum"][:, None], distinct, clusters, rng)
        clusters = joined(clusters, pairs[correlations > _MIN_CORRELATION])

    spotted = distinct[records["arrows"][distinct, MIN_SPOTS - 1].any(-1)]
    if len(spotted) < 2:
        return clusters
    tried = np.empty(0, int)

    def join_aligned(pairs: np.ndarray) -> None:
        """Try the first pair of each image that is neither joined nor tried yet."""
        nonlocal clusters, tried
        codes = np.sort(pairs) @ [len(records), 1]
        is_new = (clusters[pairs[:, 0]] != clusters[pairs[:, 1]]) & ~np.isin(codes, tried)
        codes = np.unique(codes[is_new][np.unique(pairs[is_new], return_index=True)[1] // 2])
        pairs, tried = np.c_[np.divmod(codes, len(records))], np.r_[tried, codes]
        clusters = joined(clusters, pairs[_in_batches(lambda batch: spots_line_up(*records[batch.T]), pairs, 32)])

    for nearest in _nearest_palettes(records["palette"][spotted], rng):
        join_aligned(np.c_[spotted, spotted[nearest]])
    for _ in range(_N_ROUNDS):
        join_aligned(_pairs_sharing_spots(records["patterns"][:, :_N_HASHED_SPOTS], spotted, clusters, rng))
    return clusters


def joined(clusters: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Renumber the rows' clusters, so that the two rows of each pair are in the same one."""
    links = sparse.coo_array((np.ones(len(pairs)), tuple(clusters[pairs.T])), shape=(clusters.max() + 1,) * 2)
    return sparse.csgraph.connected_components(links, directed=False)[1][clusters]


def _in_batches(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([function(batch) for batch in np.array_split(rows, len(rows) // size + 1)])


def _nearest_palettes(palettes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a row for each image's nearest neighbour, a row for its second nearest, and so on."""
    palettes = palettes.reshape(len(palettes), -1).astype(float)
    directions, spreads, _ = np.linalg.svd(palettes - palettes.mean(0), full_matrices=False)
    # The faint directions, which hold the hue, count for more. Equal points would make the tree quadratic.
    points = directions[:, :10] * spreads[:10] ** 0.3
    points += rng.normal(0, 1e-9, points.shape)
    return KDTree(points).query(points, min(_N_PALETTE_NEIGHBOURS + 1, len(points)), eps=1)[1].T[1:]


def _neighbours(
    vectors: np.ndarray, images: np.ndarray, clusters: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pair images of different clusters whose vectors a random hash sorts side by side, and give the cosines.

    ``vectors`` has shape (all images, vectors of an image, length). Each bit of the hash is the side of a plane.
    """
    _, per_image, length = vectors.shape
    planes = rng.standard_normal((length, 32), np.float32)
    middle = (unit(vectors[images[:512]]) @ planes).mean((0, 1))
    hashes = _in_batches(lambda batch: np.packbits(unit(vectors[batch]) @ planes > middle).view(">u4"), images, 512)
    image, vector = np.divmod(np.argsort(hashes, kind="stable"), per_image)
    image = images[image]
    at = np.flatnonzero(np.diff(clusters[image]))

    def cosines(at: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", *(unit(vectors[image[side], vector[side]]) for side in (at, at + 1)))

    return np.c_[image[at], image[at + 1]], _in_batches(cosines, at, 4096)


def _pairs_sharing_spots(
    patterns: np.ndarray, images: np.ndarray, clusters: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """List pairs of images with like spots, the likeliest first."""
    votes = sparse.csr_array((len(clusters),) * 2)
    for _ in range(_N_HASHES):
        pairs, cosines = _neighbours(patterns, images, clusters, rng)
        excess = cosines - _MIN_VOTING_CORRELATION
        votes += sparse.coo_array((excess[excess > 0], tuple(np.sort(pairs[excess > 0]).T)), shape=votes.shape)
    votes = votes.tocoo()
    return np.c_[votes.row, votes.col][np.argsort(-votes.data, kind="stable")]
