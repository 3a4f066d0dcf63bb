"""Files of tile features, which hold one slide each as an array of shape (tiles, features)."""

from coldbelief.data.bags.files import SUFFIXES, feature_files, find_feature_files, summarise
from coldbelief.data.bags.hdf5 import Layout, encode_features, is_own_file, read_layout

__all__ = [
    "SUFFIXES",
    "Layout",
    "encode_features",
    "feature_files",
    "find_feature_files",
    "is_own_file",
    "read_layout",
    "summarise",
]
