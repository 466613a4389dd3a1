"""A call of `polycore.derivatives` as JAX holds it: a flat list of arrays, and a static job.

All arrays have the same number of leading axes, the weights and the state too, and broadcast
along them. That is how `vmap` enters. Where the result has an axis of 1, it is summed over.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from polycore.derivatives import Call, Operand
from polycore.terms.plan import Plan

Shape: TypeAlias = tuple[Any, ...]  # of integers, or of an export's symbols


class State(NamedTuple):
    """The operands that are not differentiated."""

    domain: jax.Array | None = None  # (k, 2, d): k pieces that add up to the lows and the highs
    means: jax.Array | None = None
    stds: jax.Array | None = None

    @property
    def arrays(self) -> list[jax.Array]:
        return [each for each in self if each is not None]


class JaxJob(NamedTuple):
    plan: Plan
    leading: Shape  # of the result
    refusal: str = ""  # the error to raise if the deviations hold NaN, which marks unusable state
    is_domain_traced: bool = False  # as opposed to a constant, which XLA folds
    by: Operand = Operand.COTANGENT
    is_given: tuple[bool, ...] = ()  # for each of `Call.operands`, and then each field of `State`

    def pack(self, call: Call, state: State) -> tuple["JaxJob", list[jax.Array]]:
        every = [*call.operands, *state]
        job = self._replace(by=call.by, is_given=tuple(each is not None for each in every))
        return job, [each for each in every if each is not None]

    def unpack(self, arrays: Sequence[Any]) -> tuple[Call, State]:
        rest = iter(arrays)
        *operands, domain, means, stds = [next(rest) if each else None for each in self.is_given]
        orders = [1] * (len(operands) - len(Operand))
        return Call.of(self.by, orders, operands), State(domain, means, stds)

    def result_shape(self, arrays: Sequence[Any]) -> Shape:
        (by, _, weights, cotangent, _), n_terms = self.unpack(arrays)[0], self.plan.n_terms
        if by == Operand.X:
            return *self.leading, self.plan.n_features
        if by == Operand.WEIGHTS:
            assert cotangent is not None
            return *self.leading, cotangent.shape[-1], n_terms
        return *self.leading, n_terms if weights is None else weights.shape[-2]

    def broadcast_shape(self, arrays: Sequence[Any]) -> Shape:
        """The leading axes that the arrays and the result have together."""
        rank = len(self.leading)
        return jnp.broadcast_shapes(self.leading, *(array.shape[:rank] for array in arrays))


def broadcast(array: jax.Array, leading: Shape) -> jax.Array:
    return jnp.broadcast_to(array, (*leading, *array.shape[len(leading) :]))


def sum_to(array: jax.Array, leading: Shape) -> jax.Array:
    """The transpose of `broadcast`."""
    axes = tuple(axis for axis, size in enumerate(leading) if size != array.shape[axis])
    return array.sum(axes, keepdims=True) if axes else array
