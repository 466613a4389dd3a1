"""How a call of `polycore.derivatives` lies in a flat list of tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from polycore.basis import Basis
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Array, Direction


class Layout(NamedTuple):
    """The list holds the call's operands, all 2-D, and then the state, which is not differentiated.

    The state is the domain, then the means and the deviations, each only if the layout has it.
    """

    basis: Basis
    has_domain: bool  # in place of the basis's own, as `polycore.terms.pieces.in_pieces` gives it
    has_statistics: bool
    by: Operand = Operand.COTANGENT

    @property
    def width(self) -> int:
        """The number of columns in the result."""
        return self.basis.n_features if self.by == Operand.X else self.basis.n_terms

    def pack(self, call: Call, state: Sequence[Array]) -> tuple["Layout", list[Array]]:
        operands = [each for each in call.operands if each is not None]
        return self._replace(by=call.by), [*operands, *state]

    def unpack(self, inputs: Sequence[Array]) -> tuple[Call, Sequence[Array]]:
        count = len(inputs) - self.has_domain - 2 * self.has_statistics
        x, *vectors = inputs[:count]
        cotangent = vectors.pop(0) if self.by == Operand.X else None
        return Call(self.by, x, None, cotangent, tuple(map(Direction, vectors))), inputs[count:]
