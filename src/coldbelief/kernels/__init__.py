"""Hot loops in Numba: arrays in, arrays out."""
