"""The layer's running statistics as Keras weights, which change together or not at all."""

from collections.abc import Callable, Iterable

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from polycore.adapters.keras import backends
from polycore.adapters.keras.narrowing import Needs
from polycore.kernels.interface import Array
from polycore.statistics.precision import MOST_LOSS, exceeds_float32
from polycore.statistics.running import Running


class _Weight(keras.Variable):
    """A model's `set_weights` passes the layer by, so each weight reports what it is given."""

    report: Callable[[str, ArrayLike], bool]  # whether to take the value now

    def assign(self, value: Array) -> Array:
        # Tensors come from Keras's training loops, and reading them would wait for the device.
        is_tensor = ops.is_tensor(value) or isinstance(value, keras.Variable)
        return self.overwrite(value) if is_tensor or self.report(self.name, value) else value

    def overwrite(self, value: Array) -> Array:
        with np.errstate(over="ignore"):
            return super().assign(value)


class RunningWeights:
    def __init__(self, n_terms: int) -> None:
        self._n_terms, self._dtype = n_terms, backends.widest_float()
        self.variables = [
            _Weight(
                "ones" if name == "stds" else "zeros",
                () if name == "count" else (n_terms,),
                self._dtype,
                trainable=False,
                autocast=False,
                name=name,
            )
            for name in Running._fields
        ]
        for variable in self.variables:
            variable.report = self._notice
        self.needs = Needs()  # of the data that the statistics came from, where that is known
        self._before: list[np.ndarray] = []
        self._assigned: dict[str, ArrayLike] = {}

    def read(self) -> list[np.ndarray]:
        return [np.asarray(backends.to_numpy(each), np.float64) for each in self.variables]

    def write(self, arrays: Iterable[ArrayLike], needs: Needs | None = None) -> None:
        """Takes all four, or raises and changes nothing."""
        self._before = self.read()
        self._overwrite(self._accept(arrays))
        self.needs = self.needs if needs is None else needs

    def _accept(self, arrays: Iterable[ArrayLike]) -> Running:
        running = checked(self._n_terms, self._dtype, arrays)
        if not np.array_equal(running.means, Running(*self._before).means):
            self.needs = Needs()
        return running

    def _overwrite(self, arrays: Iterable[np.ndarray]) -> None:
        self._assigned = {}
        for variable, array in zip(self.variables, arrays, strict=True):
            variable.overwrite(array.astype(self._dtype))

    def _notice(self, name: str, value: ArrayLike) -> bool:
        """Keras sets the count first. Then the four are checked together, and else each alone."""
        if name == "count" or name in self._assigned or not self._assigned:
            self._before, self._assigned = self.read(), {}
        self._assigned[name] = value
        if "count" in self._assigned and len(self._assigned) < len(self.variables):
            return name != "count"  # which waits, since Keras may yet refuse the others' shape
        arrays = dict(zip(Running._fields, self._before, strict=True)) | self._assigned
        try:
            self._overwrite(self._accept(arrays.values()))
        except ValueError:
            self._overwrite(self._before)
            raise
        return False


def checked(n_terms: int, dtype: str, arrays: Iterable[ArrayLike]) -> Running:
    """The statistics, if they are sound and weights of `dtype` can standardize by them."""
    running = Running.checked(n_terms, *map(backends.to_numpy, arrays))
    if dtype != "float64":
        for term in np.flatnonzero(exceeds_float32(running.means, running.stds, MOST_LOSS))[:1]:
            raise ValueError(
                f"term {term} has mean {running.means[term]:.6g} and deviation "
                f"{running.stds[term]:.6g}, which float32 cannot standardize by, and there is no "
                f"float64 here. Center and scale the data, or {backends.GET_FLOAT64}"
            )
    return running
