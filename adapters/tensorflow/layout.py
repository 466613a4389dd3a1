"""A call of `polycore.derivatives` as the inputs of one TensorFlow operation."""

from collections.abc import Sequence
from typing import NamedTuple

from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Array, Direction
from polycore.terms.plan import Plan


class Layout(NamedTuple):
    """The inputs are the call's operands, all 2-D, and then any means and stds."""

    plan: Plan
    has_statistics: bool
    is_forced: bool  # to be lowered
    by: Operand = Operand.COTANGENT

    @property
    def width(self) -> int:
        """The number of columns in the result."""
        return self.plan.n_features if self.by == Operand.X else self.plan.n_terms

    def pack(self, call: Call, statistics: Sequence[Array]) -> tuple["Layout", list[Array]]:
        operands = [each for each in call.operands if each is not None]
        return self._replace(by=call.by), [*operands, *statistics]

    def unpack(self, inputs: Sequence[Array]) -> tuple[Call, Sequence[Array]]:
        count = len(inputs) - 2 * self.has_statistics
        x, *vectors = inputs[:count]
        cotangent = vectors.pop(0) if self.by == Operand.X else None
        return Call(self.by, x, None, cotangent, tuple(map(Direction, vectors))), inputs[count:]
