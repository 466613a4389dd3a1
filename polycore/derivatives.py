"""The calls that frameworks differentiate, and the rules under which they are closed.

Every call is a gradient of one scalar, `sum(cotangent * (terms @ weights.T))`, where the terms are
differentiated along some directions and no weights stand for the identity. That scalar is linear
in all but x, and differentiating it by x adds a direction. So each derivative of a call, forward
or reverse, is another call, and an adapter needs one primitive for all orders.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from polycore import operations
from polycore.arrays.spaces import Space
from polycore.kernels.interface import Array, Direction, Intervals, Statistics, Terms
from polycore.terms.plan import Plan

# Leaving a framework's graph or transform for a kernel takes about 0.1 ms, in which the lowered
# form computes this many terms.
SMALLEST_KERNEL_JOB = 2**15


def pays_for_kernels(n_rows: int, n_terms: int) -> bool:
    """Whether a call inside a graph or a transform is large enough to run on the kernels."""
    return n_rows * n_terms >= SMALLEST_KERNEL_JOB


class Operand(IntEnum):
    """Positions in `Call.operands`. The directions' vectors follow."""

    X = 0
    WEIGHTS = 1
    COTANGENT = 2


_X, _WEIGHTS, _COTANGENT = Operand  # a member is slow to look up


class Call(NamedTuple):
    """The gradient by one operand; by the cotangent, that is the terms or their weighted sums.

    The operand that it is taken by is None, unless it is x. The result has that operand's shape:
    (..., d) for x, (k, P) for the weights, and (..., k) or (..., P) for the cotangent.
    """

    by: Operand
    x: Array
    weights: Array | None = None
    cotangent: Array | None = None
    directions: tuple[Direction, ...] = ()

    @classmethod
    def of(cls, by: Operand, orders: Sequence[int], operands: Sequence[Array]) -> "Call":
        """The call whose `by`, `orders` and `operands` these are."""
        if not orders:
            return cls(by, operands[0], operands[1], operands[2])
        x, weights, cotangent, *vectors = operands
        return cls(by, x, weights, cotangent, tuple(map(Direction, vectors, orders)))

    @property
    def orders(self) -> tuple[int, ...]:
        return tuple([each.order for each in self.directions]) if self.directions else ()

    @property
    def operands(self) -> list[Array | None]:
        _, *operands, directions = self
        return operands + [each.vectors for each in directions] if directions else operands

    def result_shape(self, n_terms: int) -> tuple[int, ...]:
        if self.by == _X:
            return tuple(self.x.shape)
        if self.by == _WEIGHTS:
            assert self.cotangent is not None
            return self.cotangent.shape[-1], n_terms
        return *self.x.shape[:-1], n_terms if self.weights is None else self.weights.shape[0]

    def pushed_forward(self, position: int, tangent: Array) -> "Call":
        """The call for the result's derivative along a tangent of `operands[position]`."""
        if position == _X:
            return self._replace(directions=(*self.directions, Direction(tangent)))
        operands = self.operands
        operands[position] = tangent
        return Call.of(self.by, self.orders, operands)

    def pulled_back(self, position: int, upstream: Array) -> "Call":
        """The call for the gradient of sum(upstream * result) by `operands[position]`.

        The vectors of a direction above order 1 must be constants.
        """
        by, x, weights, cotangent, directions = self
        if by == _COTANGENT:
            cotangent = upstream
        elif by == _WEIGHTS:
            weights = upstream
        else:
            directions = (*directions, Direction(upstream))
        if position == _X:
            return Call(_X, x, weights, cotangent, directions)
        if position == _WEIGHTS:
            return Call(_WEIGHTS, x, None, cotangent, directions)
        if position == _COTANGENT:
            return Call(_COTANGENT, x, weights, None, directions)
        at = position - len(Operand)
        assert directions[at].order == 1
        return Call(_X, x, weights, cotangent, directions[:at] + directions[at + 1 :])


def run(
    space: Space,
    plan: Plan,
    statistics: Statistics | None,
    call: Call,
    domain: Intervals | None = None,
) -> Array:
    """The result of a call, from the kernels."""
    by, x, weights, cotangent, directions = call
    terms = Terms(plan, x, statistics, directions, domain)
    if by == _COTANGENT:
        if weights is None:
            return operations.expand(space, terms)
        return operations.evaluate(space, terms, weights)
    if by == _WEIGHTS:
        return operations.evaluate_gradients(space, terms, None, cotangent, for_x=False)[1]
    if weights is None:
        return operations.pull_back(space, terms, cotangent)
    return operations.evaluate_gradients(space, terms, weights, cotangent, for_weights=False)[0]
