"""Experiments on a data set: training, baselines, cross-validation and their statistics."""
