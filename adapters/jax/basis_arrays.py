"""`BasisArrays`: a basis whose domain and statistics are leaves of a pytree."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polycore.basis import Basis
from polycore.standardizer import Standardizer, basis_of, running_of
from polycore.terms import domains
from polycore.terms.pieces import in_pieces


def has_float64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


@jax.tree_util.register_pytree_with_keys_class
class BasisArrays:
    """A snapshot of a `Basis` or a `Standardizer`, to keep in a model beside its parameters.

    `expand` and `evaluate` take it as a basis. Its domain and statistics are its leaves, so
    checkpoints save and restore them, and a jitted function takes new ones without compiling again.
    The leaves are integers that hold float64's bits. So they keep every digit without x64, and no
    optimizer or cast of a model's floats changes them.

    >>> from polycore.adapters.jax import expand
    >>> arrays = BasisArrays(polycore.Basis(1, 2, domain=(0, 10)))
    >>> jax.jit(expand)(jnp.array([10.0]), arrays).tolist()
    [1.0, 1.0]
    """

    def __init__(self, basis: Basis | Standardizer) -> None:
        running, basis = running_of(basis), basis_of(basis)
        self._terms = basis.with_domain(None)
        ends = domains.unit(basis.n_features) if basis.intervals is None else basis.intervals.ends
        statistics = np.stack([running.means, running.stds])
        leaves = _fingerprint(basis), _as_words(ends), _as_words(statistics)
        self._leaves = tuple(map(jnp.asarray, leaves))

    @cached_property
    def basis(self) -> Basis:
        """The terms, on the domain that the leaves hold. It cannot be read inside a trace."""
        ends = self._on_host(1)
        is_unmapped = np.array_equal(ends, domains.unit(self._terms.n_features))
        return self._terms if is_unmapped else self._terms.with_domain(ends)

    @property
    def means(self) -> np.ndarray:
        """What is subtracted from the terms: (P,), float64. It cannot be read inside a trace."""
        return self._on_host(2)[0]

    @property
    def stds(self) -> np.ndarray:
        """What the terms are then divided by, likewise."""
        return self._on_host(2)[1]

    def _on_host(self, leaf: int) -> np.ndarray:
        if not np.array_equal(self._leaves[0], _fingerprint(self._terms)):
            raise ValueError(f"these arrays were saved with other terms than {self._terms}")
        return np.ascontiguousarray(np.asarray(self._leaves[leaf])[..., :2]).view("<f8")[..., 0]

    def in_trace(self) -> tuple[Basis, jax.Array, jax.Array, jax.Array]:
        """The terms, whether the leaves are those of others, and the domain and the statistics.

        The last two come as pieces that add up to them. Not part of the public interface.
        """
        fingerprint, domain, statistics = self._leaves
        is_foreign = jnp.any(fingerprint != _fingerprint(self._terms))
        return self._terms, is_foreign, _as_pieces(domain), _as_pieces(statistics)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], Basis]:
        # A checkpointer that matches leaves by name refuses other terms as it restores.
        names = f"terms_{self._terms.plan.fingerprint}", "domain", "statistics"
        return list(zip(map(jax.tree_util.DictKey, names), self._leaves, strict=True)), self._terms

    @classmethod
    def tree_unflatten(cls, terms: Basis, leaves: Sequence[jax.Array]) -> "BasisArrays":
        arrays = object.__new__(cls)
        arrays._terms, arrays._leaves = terms, tuple(leaves)
        return arrays

    def __repr__(self) -> str:
        return f"<BasisArrays of {self._terms}>"


def _fingerprint(basis: Basis) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(basis.plan.fingerprint), "<u4")


def _as_words(values: np.ndarray) -> np.ndarray:
    """Four 32-bit words for each value: two of its float64, then two float32 pieces of it.

    A program without x64 cannot read the first two, since some devices have no float64 at all.
    """
    with np.errstate(over="ignore"):
        pieces = np.stack(list(in_pieces(values)[:2]), -1).astype("<f4")
    return np.concatenate([values[..., None].astype("<f8").view("<u4"), pieces.view("<u4")], -1)


def _as_pieces(words: jax.Array) -> jax.Array:
    if has_float64():
        return jax.lax.bitcast_convert_type(words[..., :2], np.float64)[None]
    return jnp.moveaxis(jax.lax.bitcast_convert_type(words[..., 2:], np.float32), -1, 0)
