"""Where work runs: on the CPU, or on a CUDA GPU."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from coldbelief.errors import InputError

if TYPE_CHECKING:
    import torch

VARIABLE = "COLDBELIEF_DEVICE"
# A core does about this many multiply-adds while Python launches the few dozen GPU operations of one step.
_WORTH_A_GPU = 5e7


@contextmanager
def using(name: str) -> Iterator[None]:
    """Run what is inside on ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.

    The choice is held in ``COLDBELIEF_DEVICE``, so it covers every thread, and processes that start inside.
    A worker that is already running must be sent `chosen`.
    """
    if name not in ("auto", "cpu"):
        _device_named(name)
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = name
    try:
        yield
    finally:
        if before is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = before


def chosen() -> str:
    return os.environ.get(VARIABLE) or "auto"


def device_for(work: float) -> "torch.device":
    """The device for steps of ``work`` multiply-adds each: the chosen one, or a GPU if there is one and it gains."""
    name = chosen()
    if name == "auto":
        name = "cuda" if work >= _WORTH_A_GPU and _n_gpus() else "cpu"
    return _device_named(name)


def send(values: Any, device: "torch.device") -> "torch.Tensor":
    """An array or tensor of the CPU's on the device, without waiting for the work that is queued there."""
    import torch

    return torch.as_tensor(values).to(device, non_blocking=device.type != "cpu")


def free_bytes(device: "torch.device") -> int:
    import torch

    return torch.cuda.mem_get_info(device)[0]


@cache
def _n_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@cache
def _device_named(name: str) -> "torch.device":
    if not isinstance(name, str) or not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    import torch

    if name == "cpu":
        return torch.device("cpu")
    if not _n_gpus():
        cause = "it finds no CUDA GPU" if torch.version.cuda else "it was built without CUDA"
        raise InputError(f"The device {name} cannot be used by PyTorch {torch.__version__}: {cause}. Use cpu or auto.")
    number = int(name.partition(":")[2] or 0)
    if number >= _n_gpus():
        raise InputError(f"There is no device {name}: the last GPU is cuda:{_n_gpus() - 1}.")
    return torch.device("cuda", number)
