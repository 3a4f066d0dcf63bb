"""Hot loops: arrays in, arrays out. Numba's take NumPy arrays, and their namesakes in `gpu` take tensors.

Each is imported on first use, since both compilers are slow to import.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from coldbelief.devices import device_for
from coldbelief.progress import log


@cache
def kernels_on(device: torch.device, name: str) -> Any:
    """The module ``name`` for this device."""
    return import_module(f"coldbelief.kernels.{name}" if device.type == "cpu" else f"coldbelief.kernels.gpu.{name}")


def native(tensor: torch.Tensor) -> Any:
    """The tensor as its device's kernels take it."""
    return tensor.numpy() if tensor.is_cpu else tensor


def kernel_device(work: float) -> torch.device:
    """As `device_for`, but the CPU if the kernels cannot run on that GPU."""
    device = device_for(work)
    return device if device.type == "cpu" or _can_run_on(device) else torch.device("cpu")


@cache
def _can_run_on(device: torch.device) -> bool:
    # Triton has no Windows build, and fails only at its first launch without a C compiler or on an old card.
    try:
        kernels_on(device, "gibbs").check(device)
    except Exception as error:
        log.warning("Sampling stays on the CPU, since Triton cannot run on %s: %.300r", device, error)
        return False
    return True
