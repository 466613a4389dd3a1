"""A call of `polycore.derivatives` as JAX holds it: a flat list of arrays, and a static job.

All arrays have the same number of leading axes, the weights and the statistics too, and broadcast
along them. That is how `vmap` enters. Where the result has an axis of 1, it is summed over.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from polycore.derivatives import Call, Operand
from polycore.terms.plan import Plan

Shape: TypeAlias = tuple[Any, ...]  # of integers, or of an export's symbols
Statistics: TypeAlias = tuple[jax.Array, ...]  # (means, stds), or nothing


class Arithmetic(Enum):
    """The float type that the statistics need, where x is narrower than float64."""

    FLOAT32 = auto()
    FLOAT64 = auto()
    EITHER = auto()  # they are traced, so each call chooses
    CHECKED_FLOAT32 = auto()  # they are traced and there is no float64, so each call may refuse


class Job(NamedTuple):
    plan: Plan
    leading: Shape  # of the result
    arithmetic: Arithmetic
    is_forced: bool  # to be lowered
    by: Operand = Operand.COTANGENT
    is_given: tuple[bool, ...] = ()  # for each of `Call.operands`

    def pack(self, call: Call, statistics: Statistics) -> tuple["Job", list[jax.Array]]:
        is_given = tuple(each is not None for each in call.operands)
        arrays = [each for each in call.operands if each is not None]
        return self._replace(by=call.by, is_given=is_given), [*arrays, *statistics]

    def unpack(self, arrays: Sequence[Any]) -> tuple[Call, Statistics]:
        rest = iter(arrays)
        operands = [next(rest) if is_given else None for is_given in self.is_given]
        return Call.of(self.by, [1] * (len(operands) - len(Operand)), operands), tuple(rest)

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
