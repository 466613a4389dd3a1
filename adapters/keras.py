"""A Keras layer, for the TensorFlow, torch and JAX backends."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from polycore.statistics.scaling import Scaling

from polycore import lowered
from polycore.arrays.checks import check_points, check_unmasked, not_real
from polycore.basis import Basis
from polycore.extras import requires
from polycore.formats import FORMAT, check_format
from polycore.statistics import moments
from polycore.statistics.moments import Moments
from polycore.terms.options import degree_unless_terms, is_sequence

with requires("keras"):
    import keras
    from keras import ops

__all__ = ["PolynomialExpansion"]

_BACKEND = keras.backend.backend()
_LARGEST_OFFSET = 2**16  # leaves 8 of float32's 24 bits
_PRIMITIVES = lowered.Primitives(
    partial(ops.take, axis=-1), partial(ops.concatenate, axis=-1), ops.ones_like
)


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
        lowered: on TensorFlow, use only its own operations; see `polycore.adapters.tensorflow`.

    Attributes:
        basis: the `polycore.Basis`, once built.
        means: (P,), not trainable. The layer returns `(term - means) / stds`; see `adapt`.
        stds: (P,), not trainable.

    >>> PolynomialExpansion(2)(np.float32([[2, 3]])).shape[-1]
    5
    """

    def __init__(
        self,
        degree: Any = 2,
        *,
        include_bias: bool = False,
        interaction_only: bool = False,
        max_interaction: int | None = None,
        q_norm: float | None = None,
        terms: Any = None,
        family: str = "power",
        domain: Any = None,
        lowered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.degree, self.terms, self.domain = map(_plain, (degree, terms, domain))
        self.include_bias, self.interaction_only = _plain(include_bias), _plain(interaction_only)
        self.max_interaction, self.family, self.lowered = _plain(max_interaction), family, lowered
        self.q_norm = _plain(q_norm)
        self.supports_masking = True
        self._needs_float64 = False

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

    def _basis_for(self, shape: Any) -> Basis:
        if not len(shape) or shape[-1] is None:
            raise ValueError(
                f"x has shape {tuple(shape)}, expected a known number of features last"
            )
        options = self._options()
        options["degree"] = degree_unless_terms(self.degree, self.terms)
        return Basis(shape[-1], **options)

    def build(self, input_shape: Any) -> None:
        basis = self._basis_for(input_shape)
        basis.options.check_limits()
        self.basis = basis
        add = partial(self.add_weight, dtype=_widest_float(), trainable=False, autocast=False)
        self.count = add(name="count", shape=(), initializer="zeros")
        self.means = add(name="means", shape=(basis.n_terms,), initializer="zeros")
        self.stds = add(name="stds", shape=(basis.n_terms,), initializer="ones")
        # As stds, but 0 for a constant term, so that adapting can go on.
        self.spreads = add(name="spreads", shape=(basis.n_terms,), initializer="zeros")
        if _BACKEND == "torch":
            from polycore.adapters.torch.keys import key_of

            self._key = key_of(basis)

    def adapt(self, data: Any, reset: bool = True) -> None:
        """Standardizes the terms by their mean and deviation on `data`.

        Args:
            data: an array (..., d), or a batched `tf.data.Dataset` or other iterable of batches.
                Of a batch `(x, y)` it takes x. NaN or infinity raises and changes nothing.
            reset: forget earlier calls, as Keras's own `adapt` does.
        """
        basis, state = self.basis if self.built else None, None
        if self.built and not reset:
            state = Moments(int(_to_numpy(self.count)), *map(_to_numpy, (self.means, self.spreads)))
        for batch in _batches(data):
            basis = basis or self._basis_for(np.shape(batch))
            measured = basis.measure(batch)
            state = measured if state is None else moments.merge(state, measured)
        if basis is None or state is None:
            raise ValueError("data has no batches, expected at least one")
        held = _as_weights(state)
        if not self.built:
            self.build((None, basis.n_features))
        self.set_weights([np.array(state.n_rows, held.dtype), *held])
        self._note_precision()

    def _note_precision(self) -> None:
        self._needs_float64 = Scaling(_to_numpy(self.means), _to_numpy(self.stds)).needs_float64

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.built:
            self._note_precision()

    def _output_dtype(self, x: Any) -> str:
        dtype = keras.backend.standardize_dtype(x.dtype)
        if dtype.startswith(("complex", "string")):
            raise not_real("x", dtype)
        return "float64" if dtype == "float64" else self.variable_dtype

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, np.ndarray):  # Keras would drop the mask
            check_unmasked("x", x)
        return super().__call__(x, *args, **kwargs)

    def call(self, x: Any) -> Any:
        dtype = self._output_dtype(x)
        # The kernels read and write halves themselves, and integers wait for the statistics.
        if dtype == "float64":
            x = ops.cast(x, _widest_float())
        elif (
            keras.backend.is_float_dtype(x.dtype)
            and keras.backend.standardize_dtype(x.dtype) != dtype
        ):
            x = ops.cast(x, "float32")
        means, stds = self.means.value, self.stds.value
        if _BACKEND == "tensorflow":
            from polycore.adapters.tensorflow import expand

            terms = expand(x, self.basis, statistics=(means, stds), lowered=self.lowered)
        elif _BACKEND == "torch":
            from polycore.adapters.torch.routing import apply
            from torch import float32

            terms = apply(x, None, means, stds, self._key, self._needs_float64, float32)
        else:
            check_points(x.shape, self.basis.n_features)
            steps, tables = self.basis.plan.derived(lowered.make_recipe, self.means.dtype)
            x = ops.cast(x, self.means.dtype)
            terms = lowered.expand(_PRIMITIVES, steps, tables.__getitem__, x, (means, stds))
        return ops.cast(terms, dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        basis = self.basis if self.built else self._basis_for(input_shape)
        check_points(input_shape, basis.n_features)
        return (*input_shape[:-1], basis.n_terms)

    def compute_output_spec(self, x: Any) -> Any:
        return keras.KerasTensor(self.compute_output_shape(x.shape), self._output_dtype(x))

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


def _widest_float() -> str:
    if _BACKEND == "jax":
        import jax

        return jax.dtypes.canonicalize_dtype(np.float64).name
    return "float64"


def _as_weights(state: Moments) -> np.ndarray:
    """The means, stds and spreads, unless the backend's float type cannot standardize by them."""
    with np.errstate(over="ignore"):
        held = np.array([state.means, state.stds, state.spreads], _widest_float())
    if not (np.isfinite(held).all() and held[1].all()):
        cause = "the statistics of these terms are outside float32's range; scale the data"
    elif held.itemsize == 4 and (abs(state.means) > _LARGEST_OFFSET * state.stds).any():
        cause = (
            f"a term's mean is over {_LARGEST_OFFSET:,} of its deviations, which float32 cannot "
            "resolve; center the data"
        )
    else:
        return held
    raise ValueError(f"{cause}, or set JAX_ENABLE_X64=1")


def _to_numpy(variable: Any) -> np.ndarray:
    return ops.convert_to_numpy(variable).astype(np.float64)


def _batches(data: Any) -> Iterator[Any]:
    is_one_batch = hasattr(data, "shape") or isinstance(data, list | tuple)
    if isinstance(data, keras.utils.PyDataset):  # it has no end to iterate to
        data = map(data.__getitem__, range(len(data)))
    for batch in [data] if is_one_batch else data:
        x = batch[0] if isinstance(batch, list | tuple) and not is_one_batch else batch
        yield ops.convert_to_numpy(x) if ops.is_tensor(x) else x
