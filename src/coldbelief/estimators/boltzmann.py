"""The fully visible Boltzmann machine (Korenkevych et al., 2016)."""

from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import InputError
from coldbelief.estimators.constraints import Interval
from coldbelief.estimators.distribution import map_rows
from coldbelief.estimators.machine import Machine
from coldbelief.estimators.scores import RowScores
from coldbelief.learning.rows import ArrayRows, largest_variance
from coldbelief.learning.update import USUAL_BATCH, Rate
from coldbelief.models import Model, VisibleMachine

MAX_COMPLETE = 10_000


class BoltzmannMachine(Machine):
    """Binary units, one for each feature, with a weight on each edge of a graph and no hidden units.

    Parameters
    ----------
    graph : networkx graph, list of node pairs, or structured dimod sampler, optional
        By default, all pairs. Column ``i`` is the ``i``-th node in sorted order; a list of pairs of column
        numbers may leave columns out. If nodes and edges are a chip's own, `Annealer` needs no embedding.
    threshold : float
        Values above it are 1, so both 0/1 and -1/+1 data work.
    learning_rate, batch_size, n_iter, sampler, momentum, weight_decay, verbose, random_state
        As for `RBM`.

    Attributes
    ----------
    nodes_ : list
    edges_ : ndarray of shape (n_edges, 2)
        Pairs of column numbers.
    weights_ : ndarray of shape (n_edges,)
    intercept_ : ndarray of shape (n_features,)
        The log weight of bits x is ``intercept_ @ x + weights_ @ x[edges_].prod(axis=1)``.
    likelihood_curve_, history_
        As for `RBM`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Machine._parameter_constraints,
        "threshold": [Interval(Real, None, None, closed="neither")],
    }
    _PARAMETERS = ("weights_", "intercept_")
    _ARRAYS = (*_PARAMETERS, "edges_")
    _VALUES = (*Machine._VALUES, "nodes_")

    def __init__(
        self,
        graph: Any = None,
        *,
        threshold: float = 0.5,
        learning_rate: float | str = "auto",
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        sampler: Any = None,
        momentum: float = 0.5,
        weight_decay: float = 0.0,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.graph = graph
        self.threshold = threshold
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.sampler = sampler
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.verbose = verbose
        self.random_state = random_state

    def score_samples(self, X: Any) -> RowScores:
        """The exact log pseudo-likelihood of each row in nats: the sum of log p(feature | the others)."""
        model = self._model().to(torch.float64)
        rows = ArrayRows(self._validate(X, reset=False), self._to_units)
        return RowScores(map_rows(rows, model, _pseudo_likelihood).numpy(), 0.0, "exact")

    def _start(self, X: Any, rng: np.random.Generator) -> Model:
        n_features = X.shape[1]
        if self.graph is None:
            if n_features > MAX_COMPLETE:
                raise InputError(
                    f"All pairs of {n_features} features are too many; the limit is {MAX_COMPLETE:,}. Give a graph."
                )
            self.nodes_, self.edges_ = list(range(n_features)), np.transpose(np.triu_indices(n_features, 1))
        else:
            nodes, edges = _nodes_and_edges(self.graph)
            self.nodes_ = list(range(n_features)) if set(nodes) <= set(range(n_features)) else nodes
            if len(self.nodes_) != n_features:
                raise InputError(f"The graph has {len(nodes)} nodes, but X has {n_features} features.")
            column = {node: index for index, node in enumerate(self.nodes_)}
            pairs = np.array([(column[u], column[v]) for u, v in edges if u != v], int).reshape(-1, 2)
            self.edges_ = np.unique(np.sort(pairs), axis=0)
        return self._model_of((torch.zeros(len(self.edges_)), self._rows(X).survey().mean(0).logit(1e-3)))

    def _model_of(self, parameters: tuple[Tensor, ...]) -> Model:
        weights, biases = parameters
        labels = [] if self.graph is None else [tuple(node) if isinstance(node, list) else node for node in self.nodes_]
        return VisibleMachine(weights, biases, np.array(self.edges_.T, order="C"), labels)

    def _rate_for(self, model: Model, sample: Tensor, batch_size: int, n_updates: int | None) -> Rate:
        # A pair's curvature grows as the square of the variance that its neighbourhood shares.
        neighbours = np.bincount(self.edges_.ravel()).max(initial=0)
        variance = min(largest_variance(sample), (neighbours + 1) / 4)
        return Rate(0.5 / max(variance**2, 0.5) * min(1.0, batch_size / USUAL_BATCH) ** 0.5)

    def _check_values(self, X: Any) -> None:
        """The threshold makes bits of anything."""

    def _to_units(self, rows: Tensor) -> Tensor:
        return (rows if rows.dtype == torch.bool else rows > self.threshold).view(torch.uint8)

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.graph is not None:
            nodes, edges = _nodes_and_edges(self.graph)
            settings["graph"] = [*edges, *((node, node) for node in nodes)]  # a loop only lists its node
        return settings


def _pseudo_likelihood(model: Model, bits: Tensor) -> Tensor:
    return torch.nn.functional.logsigmoid(model.fields(bits) * (2.0 * bits - 1)).sum(1)


def _nodes_and_edges(graph: Any) -> tuple[list[Any], list[tuple[Any, ...]]]:
    try:
        pairs = getattr(graph, "edgelist", getattr(graph, "edges", graph))
        edges = [tuple(tuple(node) if isinstance(node, list) else node for node in (u, v)) for u, v in pairs]
        nodes = {*getattr(graph, "nodelist", getattr(graph, "nodes", ())), *(node for edge in edges for node in edge)}
        return sorted(nodes), edges
    except (TypeError, ValueError) as error:
        raise InputError(
            f"graph must be a networkx graph, a chip, or pairs of nodes that can be sorted: {error}."
        ) from error
