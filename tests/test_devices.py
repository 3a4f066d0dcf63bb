import subprocess
import sys

import pytest
import torch

from coldbelief import devices
from coldbelief.errors import InputError


@pytest.fixture
def n_gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(devices, "_n_gpus", lambda: count)
        monkeypatch.setattr(devices, "_device_named", devices._device_named.__wrapped__)

    monkeypatch.delenv(devices.VARIABLE, raising=False)
    return pretend


def test_a_gpu_gets_large_work_unless_a_device_is_chosen(n_gpus):
    n_gpus(2)
    assert [str(devices.device_for(work)) for work in (1e3, 1e12)] == ["cpu", "cuda:0"]
    with devices.using("cuda:1"):
        with devices.using("cpu"):
            assert devices.device_for(1e12) == torch.device("cpu")
        assert devices.device_for(1) == torch.device("cuda:1")
    assert devices.chosen() == "auto"


@pytest.mark.parametrize(
    ("count", "name", "message"),
    [(0, "cuda", "cannot be used"), (1, "cuda:1", "last GPU is cuda:0"), (1, "gpu", "auto, cpu, cuda or cuda:N")],
)
def test_a_device_that_is_not_there_is_refused(n_gpus, count, name, message):
    n_gpus(count)
    with pytest.raises(InputError, match=message), devices.using(name):
        pass
    assert devices.chosen() == "auto"


def test_a_new_process_inherits_the_choice_and_imports_no_kernels():
    code = """
import sys, coldbelief.devices
with coldbelief.devices.using(coldbelief.devices.chosen()):
    print(coldbelief.devices.chosen(), "torch" in sys.modules)
from coldbelief import RBM, BoltzmannMachine, ConvDBNClassifier, DBNClassifier, load
print(*{"numba", "triton", "dimod", "networkx"} & set(sys.modules))
"""
    with devices.using("cpu"):
        assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["cpu", "False"]
