"""Finding copies and near-copies among images and rows of measurements, and keeping them together."""

from coldbelief.data.copies.clusters import with_copies
from coldbelief.data.copies.finding import copies_of, find_copies
from coldbelief.data.copies.fingerprints import fingerprint
from coldbelief.data.copies.rows import join_rounded_rows, rounded_copies_of, row_fingerprints

__all__ = [
    "copies_of",
    "find_copies",
    "fingerprint",
    "join_rounded_rows",
    "rounded_copies_of",
    "row_fingerprints",
    "with_copies",
]
