"""The layer's domain and statistics as Keras weights, which are checked whenever they are set."""

import json
from collections.abc import Callable, Iterable, Mapping

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from polycore.adapters.keras import backends
from polycore.adapters.keras.resolution import NARROW_TYPES, check_inputs, too_narrow_for_domain
from polycore.arrays.checks import check_shape
from polycore.basis import Basis
from polycore.kernels.interface import Array
from polycore.standardizer import running_of
from polycore.statistics.precision import MOST_LOSS, exceeds_float32
from polycore.statistics.running import Running
from polycore.terms import domains
from polycore.terms.pieces import in_pieces, joined

# Keras sets weights one at a time, in this order or by name. Either way "basis" comes first, so
# other terms are refused before anything has changed.
NAMES = ("basis", "means", "stds", "spreads", "count", "domain")


class _Path(str):
    """A weight's path, which also matches itself with or without the names of enclosing models.

    A layer that is adapted before it joins a model lacks those names. Keras restores an Orbax
    checkpoint by comparing paths, and would skip its weights without a word.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        shorter, longer = sorted([str(self), str(other)], key=len)
        return shorter == longer or (shorter.count("/") == 1 and longer.endswith(f"/{shorter}"))


class _Weight(keras.Variable):
    """A model's `set_weights` and most loaders pass the layer by, and assign to each weight."""

    receive: Callable[[str, ArrayLike], None]

    @property
    def path(self) -> str:
        return _Path(super().path)

    def assign(self, value: Array) -> Array:
        if backends.is_traced(value):
            raise TypeError(f"{self.path} cannot be set inside a trace, where it cannot be checked")
        self.receive(self.name, value)
        return value

    def overwrite(self, value: np.ndarray) -> None:
        super().assign(value.astype(self.dtype))


class LayerState:
    """The weights, and what follows from them.

    Beside the statistics, "domain" holds the lows and the highs in pieces that float32 keeps whole.
    "basis" holds the fingerprint of the terms, and the types too narrow for the adapted data.
    """

    def __init__(self, basis: Basis) -> None:
        self.basis, self._dtype = basis, backends.widest_float()
        self.too_narrow_for_domain = too_narrow_for_domain(basis)
        self.too_narrow_for_data: frozenset[str] = frozenset()
        self.traced_dtypes: set[str] = set()  # of the inputs to compiled functions
        self._written = {"basis": basis_weight(basis, ()), "domain": in_pieces(_ends(basis))}
        self._written |= running_of(basis)._asdict()
        self.weights = {name: self._make_weight(name) for name in NAMES}
        self.was_written, self._writes = False, 0
        self._before: dict[str, np.ndarray] = {}
        self._awaited: set[str] = set()

    def _make_weight(self, name: str) -> _Weight:
        array = self._written[name].astype(self._dtype)
        weight = _Weight(
            lambda shape, dtype: ops.convert_to_tensor(array, dtype),
            array.shape,
            self._dtype,
            trainable=False,
            autocast=False,
            name=name,
        )
        weight.receive = self._receive
        return weight

    def read(self) -> dict[str, np.ndarray]:
        if backends.BACKEND == "jax":  # where Keras empties the weights while it trains
            return dict(self._written)
        return {name: backends.to_numpy(weight) for name, weight in self.weights.items()}

    def write(self, given: Mapping[str, ArrayLike], is_complete: bool = True) -> None:
        """Sets these weights, or raises and changes nothing.

        Unless `is_complete`, more are to come, so the means need not yet suit the deviations.
        """
        arrays = self.read()
        arrays |= {name: np.array(backends.to_numpy(each), float) for name, each in given.items()}
        for_data = self._check_basis(arrays["basis"])
        check_shape("the stored domain", arrays["domain"].shape, self._written["domain"].shape)
        basis, ends = self.basis, joined(arrays["domain"])
        if not np.array_equal(ends, _ends(basis)):
            basis = basis.with_domain(ends)
        running = Running.checked(basis.n_terms, *[arrays[name] for name in Running._fields])
        for_domain = too_narrow_for_domain(basis)
        if is_complete:
            check_statistics(running, self._dtype)
            check_inputs(self.traced_dtypes, for_domain, for_data)
        self.basis, self._written = basis, arrays
        self.was_written |= bool(given)
        self.too_narrow_for_domain, self.too_narrow_for_data = for_domain, for_data
        with np.errstate(over="ignore"):
            for name in given:
                self.weights[name].overwrite(arrays[name])
        self._writes = backends.count_writes(self.weights["basis"]) or 0

    def refresh(self) -> None:
        """Checks what torch's `load_state_dict` wrote, which it does without telling Keras."""
        if backends.count_writes(self.weights["basis"]) not in (None, self._writes):
            self.write({})

    def as_text(self) -> str:
        """What `tf.train.Checkpoint` must have checked, since it does not tell Keras either."""
        return json.dumps({name: self._written[name].tolist() for name in ("basis", "domain")})

    def take_text(self, text: str) -> None:
        self.write(json.loads(text))

    def _check_basis(self, stored: np.ndarray) -> frozenset[str]:
        """Refuses other terms, and returns the types that are too narrow for the adapted data."""
        own = basis_weight(self.basis, ())
        check_shape("the stored basis", stored.shape, own.shape)
        *fingerprint, bits = np.rint(stored)  # averaging checkpoints leaves rounding errors
        if not np.array_equal(fingerprint, own[:-1]):
            raise ValueError(
                f"the weights are for other terms or another family than the layer's {self.basis}"
            )
        return frozenset(dtype for at, dtype in enumerate(NARROW_TYPES) if int(bits) >> at & 1)

    def _receive(self, name: str, value: ArrayLike) -> None:
        """Takes one weight. If it is refused, the earlier ones of the same load are undone."""
        if name == "basis" or name not in self._awaited:
            # Formats 1 and 2 have only the statistics, which start with the count.
            following = {"basis": NAMES, "count": Running._fields}.get(name, ())
            self._before, self._awaited = self.read(), set(following)
        self._awaited.discard(name)
        try:
            self.write({name: value}, is_complete=not self._awaited)
        except ValueError:
            self._awaited = set()
            self.write(self._before, is_complete=False)
            raise


def _ends(basis: Basis) -> np.ndarray:
    if basis.intervals is None:
        return domains.unit(basis.n_features)
    return basis.intervals.ends


def basis_weight(basis: Basis, too_narrow: Iterable[str]) -> np.ndarray:
    """The fingerprint in 16-bit parts, which float32 holds exactly; then a bit for each type."""
    fingerprint = np.frombuffer(bytes.fromhex(basis.plan.fingerprint), ">u2")
    return np.array(
        [*fingerprint, sum(1 << NARROW_TYPES.index(each) for each in too_narrow)], float
    )


def check_statistics(running: Running, dtype: str) -> None:
    """Raises unless weights of `dtype` can standardize by these statistics."""
    if dtype == "float64":
        return
    for term in np.flatnonzero(exceeds_float32(running.means, running.stds, MOST_LOSS))[:1]:
        raise ValueError(
            f"term {term} has mean {running.means[term]:.6g} and deviation "
            f"{running.stds[term]:.6g}, which float32 cannot standardize by, and there is no "
            f"float64 here. Center and scale the data, or {backends.how_to_get_float64()}"
        )
