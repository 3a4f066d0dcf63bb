"""Exact log Z of a 24x36 RBM, beside enumeration in PyTorch in chunks."""

import numpy as np
import torch
from common import race, report

from coldbelief import RBM

rng = np.random.default_rng(0)
parameters = rng.normal(size=(36, 24)), rng.normal(size=24), rng.normal(size=36)
weights, visible_bias, hidden_bias = (torch.tensor(each, dtype=torch.float32) for each in parameters)
found = {}


def ours():
    found["coldbelief"] = RBM.from_weights(*parameters).log_partition("exact")


def chunked():
    bits = (torch.arange(4096)[:, None] >> torch.arange(12) & 1).float()
    visible, parts = bits.repeat(1, 2), []
    for high in bits:
        visible[:, 12:] = high
        hidden = torch.nn.functional.softplus(torch.addmm(hidden_bias, visible, weights.T)).sum(1)
        parts.append((visible @ visible_bias + hidden).logsumexp(0))
    found["PyTorch"] = float(torch.stack(parts).logsumexp(0))


report("exact log Z, 24x36", race({"coldbelief": ours, "PyTorch": chunked}, rounds=2))
print(found)
