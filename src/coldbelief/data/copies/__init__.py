"""Finding copies and near-copies among images."""

from coldbelief.data.copies.finding import copies_of, find_copies
from coldbelief.data.copies.fingerprints import fingerprint

__all__ = ["copies_of", "find_copies", "fingerprint"]
