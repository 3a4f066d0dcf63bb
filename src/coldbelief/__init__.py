"""Deep belief networks trained with samples from a quantum annealer, real or simulated."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "RBM": "rbm",
    "ConvDBNClassifier": "conv",
    "DBNClassifier": "dbn",
    "DBNSurvival": "dbn_survival",
    "TileDBN": "tiles.tile_dbn",
    "BagDBN": "tiles.bag_dbn",
    "BoltzmannMachine": "boltzmann",
    "NBMF": "nbmf",
    "load": "loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'coldbelief' has no attribute {name!r}")
    return getattr(import_module(f"coldbelief.estimators.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
