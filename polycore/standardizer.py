"""`Standardizer`: a basis whose terms have mean 0 and deviation 1 on the data seen so far."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polycore.basis import Basis
from polycore.expansion import Expansion
from polycore.formats import FORMAT, check_format
from polycore.kernels.cpu import forks
from polycore.kernels.interface import Statistics
from polycore.statistics import moments
from polycore.statistics.moments import Moments
from polycore.statistics.running import Running

# One for all standardizers, since a merge is short and a fork must wait for it.
_merge_lock = forks.wait_for(threading.RLock())


class Standardizer(Expansion):
    """Expands to `(term - mean) / std`, with statistics merged over batches in float64.

    It is off until first updated. It has the properties of its `Basis`, and the same array
    methods, on the standardized terms.

    >>> standardizer = polycore.Standardizer(polycore.Basis(1, 2)).update([[-1.0], [1.0]])
    >>> standardizer.means, standardizer.stds
    (array([0., 1.]), array([1., 1.]))
    >>> standardizer.expand([3.0])
    array([3., 8.])
    """

    def __init__(self, basis: Basis) -> None:
        if not isinstance(basis, Basis):
            raise TypeError(f"basis is a {type(basis).__name__}, expected a polycore.Basis")
        self._basis, self.options = basis, basis.options
        self.plan, self.intervals = basis.plan, basis.intervals
        self._watchers: set[Callable[[], None]] = set()
        self._add(Moments.empty(basis.n_terms), reset=True)

    @property
    def basis(self) -> Basis:
        """The terms that are standardized."""
        return self._basis

    @property
    def count(self) -> int:
        """The number of rows seen."""
        return self._moments.n_rows

    @property
    def means(self) -> np.ndarray:
        """What is subtracted: (P,), float64, read-only. It is 0 for the bias, which stays 1."""
        return self._statistics.means

    @property
    def stds(self) -> np.ndarray:
        """The population deviations: (P,), float64, read-only. It is 1 for a constant term."""
        return self._statistics.stds

    def update(self, x: ArrayLike, reset: bool = False) -> "Standardizer":
        """Adds a batch (..., d), first forgetting the others if `reset`. Returns self.

        A batch with NaN or infinity raises `ValueError` and changes nothing.
        """
        return self._add(self.measure(x), reset)

    def merge(self, other: "Standardizer") -> "Standardizer":
        """Adds the rows that another standardizer of the same basis has seen. Returns self."""
        if not isinstance(other, Standardizer):
            raise TypeError(f"other is a {type(other).__name__}, expected a Standardizer")
        if other.basis != self.basis:
            raise ValueError(f"other has {other.basis}, expected {self.basis}")
        return self._add(other._moments, reset=False)

    def after_next_update(self, watcher: Callable[[], None]) -> None:
        """For compiled code that holds the statistics. Not part of the public interface."""
        self._watchers.add(watcher)

    def _add(self, batch: Moments, reset: bool) -> "Standardizer":
        with _merge_lock:
            self._moments: Moments = batch if reset else moments.merge(self._moments, batch)
            means, stds = self._moments.means.copy(), self._moments.stds
            means.flags.writeable = stds.flags.writeable = False
            self._statistics = Statistics(means, stds, memo={})
            self.statistics = self._statistics if self._moments.n_rows else None
            watchers, self._watchers = self._watchers, set()
        for watcher in watchers:
            watcher()
        return self

    def __repr__(self) -> str:
        return f"<Standardizer of {self.basis}, {self.count:,} rows seen>"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "basis": self.basis, **self._moments._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"], "Standardizer")
        basis, spreads = state["basis"], state["spreads"]
        stored = state["n_rows"], state["means"], np.ones(basis.n_terms), spreads
        running = Running.checked(basis.n_terms, *stored)
        Standardizer.__init__(self, basis)
        self._add(running.moments, reset=True)


def basis_of(expansion: object) -> Basis:
    """The basis of an argument that may be a `Basis` or a `Standardizer`."""
    if isinstance(expansion, Standardizer):
        return expansion.basis
    if isinstance(expansion, Basis):
        return expansion
    raise TypeError(
        f"basis is a {type(expansion).__name__}, expected a polycore.Basis or a Standardizer"
    )


def running_of(expansion: object) -> Running:
    """The statistics of a `Standardizer`, or for a `Basis` those that change nothing."""
    if isinstance(expansion, Standardizer):
        return Running.of(expansion._moments)
    return Running.of(Moments.empty(basis_of(expansion).n_terms))


def expansion_of(basis: Basis, running: Running) -> Basis | Standardizer:
    """The inverse of `running_of`, also for means and deviations that were written by hand."""
    count, means, stds, spreads = running
    if not count and not means.any() and (stds == 1).all():
        return basis
    spreads = np.where(running.moments.stds == stds, spreads, stds)
    return Standardizer(basis)._add(Moments(max(int(count), 1), means, spreads), reset=True)
