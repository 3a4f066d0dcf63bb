"""Protocols for experiments: hold-out, cross-validation, searches, comparisons and the paper."""
