"""The state of a loop, saved now and then so that an interrupted run can go on."""

import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from coldbelief.errors import ForeignCheckpointError, InputError
from coldbelief.files import write_atomically
from coldbelief.progress import log

SECONDS_BETWEEN_SAVES = 10.0
_CHECKSUM = "checksum"

Tensors = dict[str, Tensor]


@dataclass
class Checkpoint:
    """One loop's file. ``fingerprint`` stands for the data and settings; with no ``path``, nothing is kept."""

    path: Path | None = None
    fingerprint: str = ""

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()

    def within(self, name: str) -> Self:
        """Treat this one as a folder, and give the checkpoint of one loop in it."""
        return type(self)(self.path and self.path / f"{name}.safetensors", self.fingerprint)

    def load(self) -> Tensors | None:
        """Return what was saved, or None if that is missing or damaged, so that the work is done again."""
        if self.path is None or not self.path.exists():
            return None
        try:
            with read_tensors(self.path, "checkpoint") as (tensors, metadata):
                fingerprint = metadata["fingerprint"]
        except InputError:
            log.warning("%s is damaged, so its work is done again.", self.path)
            return None
        if fingerprint != self.fingerprint:
            raise ForeignCheckpointError(
                f"{self.path} is from a run with other data or settings. Remove its folder, or use another."
            )
        return tensors

    @property
    def due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, tensors: Tensors) -> None:
        if self.path is not None:
            write_tensors(self.path, tensors, {"fingerprint": self.fingerprint})
            self._saved_at = time.monotonic()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    separate = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(separate | {_CHECKSUM: _checksum(separate, metadata)}, metadata))


@contextmanager
def read_tensors(
    path: Path, kind: str, first_check: Callable[[dict[str, str]], None] | None = None
) -> Iterator[tuple[Tensors, dict[str, str]]]:
    """A file's tensors and metadata. Whatever the block finds missing or misshapen is reported as damage."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            if first_check:
                first_check(file.metadata())
            content = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
        if not torch.equal(content[0].pop(_CHECKSUM), _checksum(*content)):
            raise ValueError("its checksum is wrong")
        yield content
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except (
        safetensors.SafetensorError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        AttributeError,
    ) as error:
        raise InputError(f"{path} is damaged, or is not a coldbelief {kind} ({error!r:.200}).") from error


def _checksum(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> Tensor:
    total = zlib.crc32("".join(metadata[name] for name in sorted(metadata)).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).numpy().data, total)
    return torch.tensor(total)


def nest(**groups: Mapping[str, Tensor]) -> Tensors:
    """Several groups of tensors in one, with names such as ``group/name``."""
    return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}


def unnest(tensors: Mapping[str, Tensor], group: str) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
