"""`PolynomialExpansion`, the Keras layer."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from polycore.adapters.keras import backends
from polycore.adapters.keras.resolution import DataRange, check_inputs
from polycore.adapters.keras.state import NAMES, LayerState, basis_weight, check_statistics
from polycore.arrays import tables
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import HALVES, operand_dtype
from polycore.arrays.refusals import Origin
from polycore.basis import Basis
from polycore.formats import FORMAT, check_format
from polycore.kernels.interface import Array
from polycore.standardizer import Standardizer, basis_of, running_of
from polycore.statistics.moments import Moments, merge
from polycore.statistics.running import Running
from polycore.terms.domains import check_domain
from polycore.terms.families import Family, as_json, check_family
from polycore.terms.options import degree_unless_terms, is_sequence

Shape: TypeAlias = Sequence[int | None]
_OPTIONS = ("degree", "include_bias", "interaction_only", "max_interaction", "q_norm", "terms")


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
        family: "power", "legendre", "chebyshev", "hermite", a `Jacobi` or a `Laguerre`.
        domain: `(low, high)`, mapped to [-1, 1] first. It is among the weights.
        lowered: use only the backend's own operations, never the kernels.

    Attributes:
        basis: the `polycore.Basis`, once built, on the domain that the weights hold.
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
        family: Family = "power",
        domain: Sequence[ArrayLike] | None = None,
        lowered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        if is_sequence(domain) and all(type(end) is tuple and len(end) == 2 for end in domain):
            check_domain(domain, 2)  # two tuples may be ambiguous, which the config's lists hide
        self.degree, self.terms, self._given_domain = map(_plain, (degree, terms, domain))
        self.include_bias, self.interaction_only = _plain(include_bias), _plain(interaction_only)
        self.max_interaction, self.q_norm = _plain(max_interaction), _plain(q_norm)
        self.family, self.lowered = check_family(family), lowered
        self.supports_masking = True
        self._declared_dtypes = frozenset[str]()  # of the `keras.Input`s that lead here
        self._format = FORMAT

    @classmethod
    def from_basis(cls, basis: Basis | Standardizer, **kwargs: Any) -> "PolynomialExpansion":
        """A built layer with these terms, and with a `Standardizer`'s present statistics.

        `kwargs` may hold `lowered`, and the arguments of every Keras layer.

        >>> PolynomialExpansion.from_basis(polycore.Basis(2, 3)).basis.n_terms
        9
        """
        options: dict[str, Any] = {"degree": None} | basis_of(basis).arguments()
        n_features = options.pop("n_features")
        layer = cls(**options, **kwargs)
        layer.build((None, n_features))
        layer._state.write(running_of(basis)._asdict())
        return layer

    @property
    def basis(self) -> Basis:
        self._state.refresh()
        return self._state.basis

    @property
    def domain(self) -> Sequence[ArrayLike] | None:
        return self.basis.domain if self.built else self._given_domain

    def _options(self) -> dict[str, Any]:
        options = {name: _plain(getattr(self, name)) for name in (*_OPTIONS, "domain")}
        return options | {"family": as_json(self.family)}

    def _basis_for(self, shape: Shape) -> Basis:
        if self.built:
            return self.basis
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
        self._state = LayerState(basis)
        self._basis_weight, self.means, self.stds, self.spreads, self.count, self._domain_weight = (
            self._state.weights.values()
        )
        self._checkpointed = backends.checkpointed(self._state.as_text, self._state.take_text)

    def adapt(self, data: ArrayLike | Iterable[Any], reset: bool = True) -> None:
        """Standardizes the terms by their mean and deviation on `data`.

        It raises `ValueError` and changes nothing on NaN or infinity, and on data that Keras would
        spoil by narrowing it.

        Args:
            data: an array (..., d), or a batched `tf.data.Dataset` or other iterable of batches.
                Of a batch `(x, y)` it takes x.
            reset: forget earlier calls, as Keras's own `adapt` does.
        """
        basis, moments, covered = self._measure(data)
        too_narrow = covered.too_narrow(basis, moments)
        if self.built and not reset:
            arrays, earlier = self._state.read(), self._state.too_narrow_for_data
            held = Running.checked(basis.n_terms, *[arrays[name] for name in Running._fields])
            if held.count:  # a few more rows lie close together, but the earlier ones did not
                too_narrow -= set(HALVES) - earlier
            moments, too_narrow = merge(held.moments, moments), too_narrow | earlier
        check_inputs(_with_delivered({covered.dtype, *self._declared_dtypes}), (), too_narrow)
        running = Running.of(moments)
        check_statistics(running, backends.widest_float())
        if not self.built:
            self.build((None, basis.n_features))
        self._state.write(running._asdict() | {"basis": basis_weight(basis, too_narrow)})

    def _measure(self, data: ArrayLike | Iterable[Any]) -> tuple[Basis, Moments, DataRange]:
        batches = _batches(data)
        if (first := next(batches, None)) is None:
            raise ValueError("data has no batches, expected at least one")
        basis = self._basis_for(first.shape)
        moments, covered = Moments.empty(basis.n_terms), DataRange(basis.n_features)
        for batch in itertools.chain([first], batches):
            moments = merge(moments, basis.measure(batch))
            covered.add(batch)
        return basis, moments, covered

    @property
    def _awaits_old_weights(self) -> bool:
        """Whether it came from a config of format 1 or 2, and has not been given weights yet."""
        return self._format < 3 and self.built and not self._state.was_written

    @property
    def weights(self) -> list[keras.Variable]:
        # A legacy .h5 file loads only into as many weights as it holds, in the same order.
        if self._awaits_old_weights:
            return [self._state.weights[name] for name in Running._fields]
        return super().weights

    def set_weights(self, arrays: Sequence[ArrayLike]) -> None:
        if not self.built or len(arrays) not in (len(NAMES), len(Running._fields)):
            return super().set_weights(arrays)  # which refuses them
        self._load(arrays)

    def load_own_variables(self, store: Mapping[str, Array]) -> None:
        stored = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118
        notes, too_narrow = stored.pop("notes", None), ()
        if not self.built or len(stored) not in (len(NAMES), len(Running._fields)):
            return super().load_own_variables(stored)  # which refuses them
        if notes is not None:  # format 2 names its basis here
            noted = json.loads(notes.tobytes())
            self.basis.check_stored(noted["basis"])
            too_narrow = noted["needs"]["too_narrow"]
        self._load([stored[str(at)] for at in range(len(stored))], too_narrow)

    def _load(self, arrays: Sequence[ArrayLike], too_narrow: Iterable[str] = ()) -> None:
        """Takes all the weights, or the four statistics that formats 1 and 2 hold."""
        names = NAMES if len(arrays) == len(NAMES) else Running._fields
        given = dict(zip(names, arrays, strict=True))
        self._state.write({"basis": basis_weight(self._state.basis, too_narrow)} | given)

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
            if x.itemsize == 8:  # which Keras would narrow, and wrap if they are integers
                dtype = x.dtype.name if backends.widest_float() == "float64" else "float32"
                x = ops.convert_to_tensor(x.astype(dtype, copy=False), dtype)
        return super().__call__(x, *args, **kwargs)

    def call(self, x: Array) -> Array:
        basis, dtype, state = self.basis, backends.dtype_of(x), self._state
        too_narrow = state.too_narrow_for_domain, state.too_narrow_for_data
        if any(too_narrow):
            check_inputs([dtype, *_with_delivered(self._declared_dtypes)], *too_narrow)
        if backends.is_traced(x):
            state.traced_dtypes |= {dtype, *_with_delivered(self._declared_dtypes)}
        domain, statistics = self._domain_weight.value, (self.means.value, self.stds.value)
        result = self._output_dtype(dtype)
        return backends.expand(x, basis, domain, statistics, result, self.lowered)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        basis = self._basis_for(input_shape)
        check_points(input_shape, basis.n_features)
        return (*input_shape[:-1], basis.n_terms)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        shape, dtype = self.compute_output_shape(x.shape), backends.dtype_of(x)
        result = self._output_dtype(dtype)
        if self.built:
            check_inputs([dtype], (), self._state.too_narrow_for_data)
        self._declared_dtypes |= {dtype}
        return keras.KerasTensor(shape, result)

    def get_config(self) -> dict[str, Any]:
        version = self._format if self._awaits_old_weights else FORMAT
        return super().get_config() | self._options() | {"lowered": self.lowered, "format": version}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PolynomialExpansion":
        config = dict(config)
        check_format(version := config.pop("format", FORMAT), "Keras layer")
        layer = cls(**config)
        layer._format = version
        return layer


def _with_delivered(dtypes: Iterable[str]) -> set[str]:
    """These types, and those that `fit` and `predict` turn arrays of them into."""
    return {each for dtype in dtypes for each in (dtype, backends.delivered_dtype(dtype))}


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
