"""From a model and its inputs to a table of predictions, by one path for `predict` and for studies."""
