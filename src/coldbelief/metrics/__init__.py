"""Statistics and their intervals, computed from arrays."""
