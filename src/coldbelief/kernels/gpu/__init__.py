"""Triton kernels, with the interfaces of the Numba ones. Each queues its work and returns without waiting."""
