"""The limits past which a fit is refused, and the error that says so."""

import psutil

_SURELY_FITS = 2**27  # bytes
# Products of numbers of about a hundred digits, of which a core does a few million a second.
MOST_WIDE_PRODUCTS = 1e8
FEW_WIDE_PRODUCTS = 5e5


class OutOfReach(ValueError):
    """The least-squares fit exists, but cannot be computed accurately within the limits."""


def check_memory(values: int, n_terms: int) -> None:
    """Refuses a step that would hold more float64 values than there is room for."""
    if 8 * values > _SURELY_FITS and 8 * values > (free := psutil.virtual_memory().available):
        raise MemoryError(
            f"fitting {n_terms:,} terms to these rows needs about {8 * values / 1e9:,.1f} GB, and "
            f"{free / 1e9:,.1f} GB are free. Ask for fewer terms: a lower degree, max_interaction, "
            "interaction_only, q_norm or terms."
        )


def wide_cost(products: float, digits: float) -> float:
    """The work of so many products of long numbers, in those of `MOST_WIDE_PRODUCTS`."""
    return products * (0.5 + (digits / 150) ** 2)


def check_wide_cost(cost: float, n_terms: int) -> None:
    if not cost <= MOST_WIDE_PRODUCTS:
        raise OutOfReach(
            f"the least-squares fit of these {n_terms:,} terms needs more than 32 digits, and "
            "there are too many terms or rows for that. The usual causes are a fill value or an "
            "outlier, inputs that nearly repeat each other, and weights or targets that span "
            "dozens of decades. Remove those rows or inputs, take logarithms of skewed columns, "
            "lower the degree, or fit a sample of the rows."
        )
