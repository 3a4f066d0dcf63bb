"""Compile every Triton kernel for a card that need not be here, and print the resources that each takes as JSON.

It is a script because one process cannot both interpret and compile. Usage: compile_kernels.py [CAPABILITY]
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from coldbelief.kernels.gpu import bridge, enumeration, gibbs, pairwise

compiled = {}


def compile_only(kernel, grid, *arguments, **constants):
    """Through Triton's own launcher, so that arguments are typed and specialised as they are in use."""
    binary = kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)
    compiled[binary.hash] = binary, constants


def resources(binary, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": binary.name,
        **constants,
        "registers": registers,
        "spilled": stack,
        "shared": binary.metadata.shared,
    }


def call_kernels():
    rng = np.random.default_rng(0)
    for n_visible, n_hidden in [(36, 20), (784, 500)]:
        parameters = torch.zeros(n_hidden, n_visible), torch.zeros(n_visible), torch.zeros(n_hidden)
        gibbs.GibbsKernel(*parameters).sweep(torch.zeros(4096, n_visible), 1.0, 1, rng)
        gibbs.anneal(parameters, parameters[1], torch.zeros(128, n_visible), np.linspace(0, 1, 2), rng)
    for n_units in (64, 5000):
        edges = torch.arange(10), torch.arange(1, 11), torch.zeros(10)
        pairwise.PairwiseKernel(torch.zeros(n_units), *edges).sweep(torch.zeros(1, n_units), 1.0, 1, rng)
    bridge.reweigh(torch.zeros(1, 512, dtype=torch.float64), torch.zeros(1, 512), 0.1, 0.5, rng)
    halves = [torch.zeros(shape, dtype=torch.float64) for shape in [(512, 36), (512, 36), 512, 512]]
    enumeration.log_sum_of_products(*halves)
    enumeration.weighted_means(*halves, True, 0.0)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]) if sys.argv[1:] else 90, 32)
    card = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(card)
    for module in (bridge, enumeration, gibbs, pairwise):
        module.launch = compile_only
    call_kernels()
    print(json.dumps([resources(*each) for each in compiled.values()]))
