"""Hot loops in Numba: arrays in, arrays out. Each is imported on first use, since Numba is slow to import."""
