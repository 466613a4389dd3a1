"""When float32 is enough to standardize by: one rule, for every back end and framework.

Subtracting a mean of 2**b deviations cancels b of float32's 24 bits.
"""

from typing import Any

import numpy as np

from polycore.terms.plan import Plan

# The bits that may be lost: where float64 is at hand; in an export, whose runtime may lack it; and
# where there is none, so that the choice is to refuse.
USUAL_LOSS, EXPORTED_LOSS, MOST_LOSS = 4, 10, 16
# Beyond this, terms could leave float32's range although their standardized values do not.
_LARGEST_DEVIATION = 1e25
GAIN = 2.0**128


def exceeds_float32(means: Any, stds: Any, lost_bits: int = USUAL_LOSS) -> Any:
    """Whether each term needs float64. It takes numbers or any library's arrays, traced or not."""
    return (
        (abs(means) > stds * float(1 << lost_bits))
        | (stds > _LARGEST_DEVIATION)
        | (stds < 1 / _LARGEST_DEVIATION)
    )


def needs_gain(std: float) -> bool:
    """Whether `1 / std` is near overflow. The kernels then divide by `std * GAIN`, and multiply."""
    return std < 2.0**-900


def forbids_gain(std: float) -> bool:
    return std > 2.0**890


def domain_exceeds_float32(plan: Plan, lost_bits: int, ends: np.ndarray | None = None) -> bool:
    """Whether rounding x to float32, before it is mapped from its domain, loses more bits."""
    center, _, gain = plan.mapping(np.float64, ends)
    return bool((abs(center * gain) > 1 << lost_bits).any())
