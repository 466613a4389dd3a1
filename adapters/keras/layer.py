"""`PolynomialExpansion`, the Keras layer."""

import json
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from numpy.typing import ArrayLike

from polycore.adapters.keras import backends, weights
from polycore.adapters.keras.narrowing import ModelInputs, Needs, WorstRows, unspoiled
from polycore.arrays import tables
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import operand_dtype
from polycore.arrays.refusals import Origin
from polycore.basis import Basis
from polycore.formats import FORMAT, check_format
from polycore.kernels.interface import Array
from polycore.statistics.moments import merge
from polycore.statistics.running import Running
from polycore.terms.options import degree_unless_terms, is_sequence

Shape: TypeAlias = Sequence[int | None]
_NOTES = "notes"  # in a weights file, beside the weights "0" to "3"


@keras.saving.register_keras_serializable("polycore")
class PolynomialExpansion(keras.layers.Layer):
    """The polynomial terms of the last axis: (..., d) -> (..., P).

    The result has the dtype of the layer's policy, or float32 under mixed precision, where squares
    would soon overflow. A float64 input stays float64.

    Args:
        degree: the highest degree, or an inclusive `(lowest, highest)` pair.
        include_bias: start with a column of ones.
        interaction_only: no input appears twice in a term.
        max_interaction: at most this many distinct inputs in a term.
        q_norm: in (0, 1]. It keeps the terms with `sum(exponent**q) <= degree**q`.
        terms: in place of `degree`, the terms wanted, each a tuple of columns.
        family: "power", "legendre", "chebyshev" or "hermite".
        domain: `(low, high)`, mapped to [-1, 1] first.
        lowered: on TensorFlow and JAX, use only their own operations;
            see `polycore.adapters.tensorflow.expand`.

    Attributes:
        basis: the `polycore.Basis`, once built.
        means: (P,), not trainable. The layer returns `(term - means) / stds`; see `adapt`.
        stds: (P,), not trainable.

    >>> PolynomialExpansion(2)(np.float32([[2, 3]])).shape[-1]
    5
    """

    def __init__(
        self,
        degree: int | Sequence[int] | None = 2,
        *,
        include_bias: bool = False,
        interaction_only: bool = False,
        max_interaction: int | None = None,
        q_norm: float | None = None,
        terms: Iterable[Iterable[int]] | None = None,
        family: str = "power",
        domain: Sequence[ArrayLike] | None = None,
        lowered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.degree, self.terms, self.domain = map(_plain, (degree, terms, domain))
        self.include_bias, self.interaction_only = _plain(include_bias), _plain(interaction_only)
        self.max_interaction, self.family, self.lowered = _plain(max_interaction), family, lowered
        self.q_norm = _plain(q_norm)
        self.supports_masking = True
        self._model_inputs = ModelInputs()

    def _options(self) -> dict[str, Any]:
        names = (
            "degree",
            "include_bias",
            "interaction_only",
            "max_interaction",
            "q_norm",
            "terms",
            "family",
            "domain",
        )
        return {name: _plain(getattr(self, name)) for name in names}

    def _basis_for(self, shape: Shape) -> Basis:
        if not len(shape) or shape[-1] is None:
            raise ValueError(
                f"x has shape {tuple(shape)}, expected a known number of features last"
            )
        options = self._options()
        options["degree"] = degree_unless_terms(self.degree, self.terms)
        return Basis(shape[-1], **options)

    def build(self, input_shape: Shape) -> None:
        basis = self._basis_for(input_shape)
        basis.options.check_limits()
        self.basis, self._running = basis, weights.RunningWeights(basis.n_terms)
        self.count, self.means, self.stds, self.spreads = self._running.variables

    def adapt(self, data: ArrayLike | Iterable[Any], reset: bool = True) -> None:
        """Standardizes the terms by their mean and deviation on `data`.

        It raises `ValueError` and changes nothing on NaN or infinity, and on data that Keras would
        spoil by narrowing it to 32 bits.

        Args:
            data: an array (..., d), or a batched `tf.data.Dataset` or other iterable of batches.
                Of a batch `(x, y)` it takes x.
            reset: forget earlier calls, as Keras's own `adapt` does.
        """
        basis, moments, worst = self.basis if self.built else None, None, WorstRows()
        if self.built and not reset:
            moments = Running(*self._running.read()).moments
        for batch in _batches(data):
            basis = basis or self._basis_for(batch.shape)
            measured = basis.measure(batch)
            moments = measured if moments is None else merge(moments, measured)
            worst.add(batch)
        if basis is None or moments is None:
            raise ValueError("data has no batches, expected at least one")
        needs = worst.needs(basis, moments)
        for dtype in (needs.dtype, *self._model_inputs.dtypes):
            needs.check(dtype)
        running = weights.checked(basis.n_terms, backends.widest_float(), Running.of(moments))
        if not self.built:
            self.build((None, basis.n_features))
        self._running.write(running, needs)

    def set_weights(self, arrays: Sequence[ArrayLike]) -> None:
        if not self.built or len(arrays) != len(Running._fields):
            return super().set_weights(arrays)  # which refuses them
        self._running.write(arrays)

    def save_own_variables(self, store: MutableMapping[str, Array]) -> None:
        super().save_own_variables(store)
        if self.built:
            notes = json.dumps({"basis": self.basis.text, "needs": self._running.needs._asdict()})
            store[_NOTES] = np.frombuffer(notes.encode(), np.uint8)

    def load_own_variables(self, store: Mapping[str, Array]) -> None:
        stored = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118
        notes, needs = stored.pop(_NOTES, None), None
        if not self.built or len(stored) != len(Running._fields):
            return super().load_own_variables(stored)  # which refuses them
        if notes is not None:  # files of polycore 0.2 have none
            noted = json.loads(notes.tobytes())
            self.basis.check_stored(noted["basis"])
            needs = Needs(noted["needs"]["dtype"], tuple(noted["needs"]["too_narrow"]))
        self._running.write([stored[str(position)] for position in range(len(stored))], needs)

    @property
    def compute_dtype(self) -> str:
        """Never a mixed policy's half, to which a `Sequential` would round the layer's input."""
        return self.variable_dtype

    def _output_dtype(self, input_dtype: str) -> str:
        operand_dtype("x", input_dtype, self.variable_dtype)  # it refuses complex numbers and text
        return "float64" if input_dtype == "float64" else self.variable_dtype

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        if isinstance(x, np.ndarray) or hasattr(x, "columns"):
            x = _as_numbers(x)  # Keras would drop a mask, and read times as ticks
            if x.itemsize == 8:
                x = unspoiled(x, self.basis if self.built else self._basis_for(x.shape))
        return super().__call__(x, *args, **kwargs)

    def call(self, x: Array) -> Array:
        dtype = backends.dtype_of(x)
        self._running.needs.check(dtype)
        self._model_inputs.check(dtype)
        statistics = self.means.value, self.stds.value
        return backends.expand(x, self.basis, statistics, self._output_dtype(dtype), self.lowered)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        basis = self.basis if self.built else self._basis_for(input_shape)
        check_points(input_shape, basis.n_features)
        return (*input_shape[:-1], basis.n_terms)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        shape, dtype = self.compute_output_shape(x.shape), backends.dtype_of(x)
        if self.built:
            self._running.needs.check(dtype)
            self._model_inputs.add(self.basis, dtype)
        return keras.KerasTensor(shape, self._output_dtype(dtype))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._options() | {"lowered": self.lowered, "format": FORMAT}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PolynomialExpansion":
        config = dict(config)
        check_format(config.pop("format", FORMAT), "Keras layer")
        return cls(**config)


def _plain(value: Any) -> Any:
    """As JSON holds it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if is_sequence(value) else value


def _as_numbers(x: ArrayLike) -> np.ndarray:
    return tables.read(Origin("x", x), is_row=True).values


def _batches(data: Any) -> Iterator[np.ndarray]:
    is_one_batch = hasattr(data, "shape") or isinstance(data, list | tuple)
    if isinstance(data, keras.utils.PyDataset):  # it has no end to iterate to
        data = map(data.__getitem__, range(len(data)))
    for batch in [data] if is_one_batch else data:
        x = batch[0] if isinstance(batch, list | tuple) and not is_one_batch else batch
        yield _as_numbers(backends.to_numpy(x))
