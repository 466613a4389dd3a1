"""Object arrays of `Decimal`, for the little arithmetic that needs more than 32 digits."""

import decimal
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from polycore.terms.plan import Plan, unroll

PAIR_DIGITS = 60  # enough that working with a double-double value adds no error to it


class Wide(NamedTuple):
    """Decimals, and the precision that arithmetic on them needs."""

    values: np.ndarray
    digits: int

    def stored(self) -> tuple[np.ndarray, int]:
        """The values as an array of text."""
        return self.values.astype(str).astype(bytes), self.digits

    @classmethod
    def restored(cls, text: np.ndarray, digits: int) -> "Wide":
        return cls(np.frompyfunc(decimal.Decimal, 1, 1)(text.astype(str)), digits)


def precision(digits: int) -> AbstractContextManager[decimal.Context]:
    """A context that owes nothing to the caller's, and gives NaN or infinity as floats do."""
    return decimal.localcontext(
        decimal.Context(
            digits, decimal.ROUND_HALF_EVEN, decimal.MIN_EMIN, decimal.MAX_EMAX, traps=[]
        )
    )


def from_floats(values: np.ndarray) -> np.ndarray:
    """The values at the present precision."""
    return np.frompyfunc(decimal.getcontext().create_decimal_from_float, 1, 1)(values)


def from_pairs(pairs: np.ndarray) -> Wide:
    """Double-double values, (2k, P), as (k, P)."""
    with precision(PAIR_DIGITS):
        high, low = np.split(from_floats(pairs), 2)
        return Wide(high + low, PAIR_DIGITS)


def to_pairs(wide: Wide) -> np.ndarray:
    """The inverse of `from_pairs`, with infinity for what float64 cannot hold."""
    with precision(wide.digits), np.errstate(all="ignore"):
        high = wide.values.astype(float)
        return np.concatenate([high, (wide.values - from_floats(high)).astype(float)])


def expand(plan: Plan, t: np.ndarray) -> np.ndarray:
    """The plan's terms as plain powers of any Python numbers: (n, d) -> (n, P)."""
    slots, filled = np.ones((len(t), plan.n_slots), object), 1 + len(plan.inputs)
    slots[:, 1:filled] = t[:, plan.inputs]
    for first, last, _, _ in plan.recurrence_steps().tolist():
        slots[:, filled] = slots[:, first] * slots[:, last]
        filled += 1
    for stage in plan.stages:
        left, right = unroll(stage)
        slots[:, filled : filled + len(left)] = slots[:, left] * slots[:, right]
        filled += len(left)
    left, right = unroll(plan.outputs)
    return slots[:, left] * slots[:, right]
