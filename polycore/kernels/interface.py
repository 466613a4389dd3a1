"""What a back end offers. `polycore.kernels.cpu` and `polycore.kernels.cuda` implement it.

Every matrix is 2-D with at least one row, in any layout, and has x's dtype and device.
"""

from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from polycore.terms.plan import Plan

Array: TypeAlias = Any  # NumPy's, CuPy's or a framework's

# A kernel holds a plane of slots for each subset of the directions.
MOST_DIRECTIONS = 6


class Statistics(NamedTuple):
    """Standardization to `(term - means) / stds`, as two contiguous float64 vectors on x's device.

    Anyone may write to them between calls, so a back end chooses its arithmetic from their values
    within each call.
    """

    means: Array
    stds: Array
    # Given only with NumPy vectors that never change, whatever x's device. A back end may keep its
    # own form of them here.
    memo: dict[object, Any] | None = None


class Intervals(NamedTuple):
    """A domain, as a contiguous float64 (2, d) array on x's device: the lows, then the highs.

    Anyone may write to it between calls. From -1 to 1 it gives the same terms as no domain.
    """

    ends: Array
    # Given only with a NumPy array that never changes, as for `Statistics`.
    memo: dict[object, Any] | None = None


class Direction(NamedTuple):
    """The operator `sum(vectors[j] * (d / dx[j]) ** order)`, with `vectors` shaped like x.

    Order 1 is the derivative along a vector; ones at order 2 give the Laplacian. Either obeys the
    product rule on the plan's products, because their two sides share no input.
    """

    vectors: Array
    order: int = 1


class Terms(NamedTuple):
    """The standardized terms at the rows of x, differentiated once along each direction."""

    plan: Plan
    x: Array
    statistics: Statistics | None = None
    directions: tuple[Direction, ...] = ()
    domain: Intervals | None = None


class GroupMoments(NamedTuple):
    """Float64 moments of the terms over separate groups of rows."""

    counts: np.ndarray  # (groups, 1)
    means: np.ndarray  # (groups, P)
    squares: np.ndarray  # the sums of squared deviations
    sizes: np.ndarray  # the largest distances from a running mean that starts at 0


class Kernels(Protocol):
    # Up to this many outputs, `evaluate` beats expanding blocks of rows for a matrix product.
    most_fused_outputs: int
    block_size: int  # values in such a block

    def expand(self, terms: Terms, out: Array) -> None:
        """out = terms, (n, P)"""

    def pull_back(self, terms: Terms, cotangent: Array, out: Array) -> None:
        """out = the gradient by x of sum(cotangent * terms). It skips inputs that no term holds."""

    def evaluate(self, terms: Terms, weights: Array, out: Array) -> None:
        """out = terms @ weights.T, in float32 or float64."""

    def evaluate_gradients(
        self,
        terms: Terms,
        weights: Array | None,
        cotangent: Array,
        for_x: Array | None,
        for_weights: Array | None,
    ) -> None:
        """Writes those gradients of sum(cotangent * evaluate) that are not None.

        `for_x` is written as by `pull_back`. Without it, `weights` may be None.
        """

    def moments(self, terms: Terms) -> GroupMoments:
        """The one kernel that waits for its device. It takes no directions."""
