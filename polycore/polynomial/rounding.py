"""Whether a polynomial can be rounded to float32 and stay right to float32's own precision.

Rounding the coefficients, and computing in float32, errs by about a rounding of each term's share.
Those errors are independent, so they add as squares. The kernels map and standardize without
further loss, so only cancellation among the shares matters.
"""

import numpy as np

from polycore.expansion import Expansion
from polycore.kernels.cpu.horner.table import suits_float32
from polycore.statistics.precision import EXPORTED_LOSS, USUAL_LOSS

_SAMPLED_ROWS, _VALUES_IN_A_BLOCK = 256, 2**20
_LARGEST = float(np.finfo(np.float32).max)


def check_float32(
    basis: Expansion,
    coef: np.ndarray,
    intercept: np.ndarray,
    x_range: np.ndarray | None,
    y_range: np.ndarray | None,
) -> None:
    """Raises `ValueError`, with the cause, unless the rounding is safe."""
    coef, intercept = np.atleast_2d(coef.T), intercept.reshape(-1)
    if max(abs(coef).max(initial=0), abs(intercept).max()) > _LARGEST:
        raise _refusal("a coefficient is beyond its range")
    box = _usual_range(basis) if x_range is None else x_range
    if box is None:
        if not suits_float32(coef):
            raise _refusal("a coefficient is too near the ends of its range")
        return
    _check_inputs(box, basis.plan.inputs)
    with np.errstate(all="ignore"):
        sizes, scale = _largest(basis, coef, intercept, box)
        if y_range is not None:
            scale = abs(y_range).max(axis=0).reshape(-1)
        # Below the smallest normal number, the spacing of float32 stops shrinking.
        held = np.where(coef == 0, 0, np.maximum(abs(coef), np.finfo(np.float32).tiny))
        shares = np.hypot(np.linalg.norm(held * sizes, axis=1), intercept)
    if not (sizes.max(initial=0) < _LARGEST and (shares < _LARGEST).all()):
        raise _refusal("its terms overflow")
    for output in np.flatnonzero(shares > 2**USUAL_LOSS * scale)[:1]:
        raise _refusal(
            f"terms of size {shares[output]:.3g} cancel to values of at most {scale[output]:.3g}"
        )


def _usual_range(basis: Expansion) -> np.ndarray | None:
    """The domain; or a uniform distribution's ends, if the statistics give those of each input."""
    if basis.intervals is not None:
        return basis.intervals.ends
    if basis.statistics is None:
        return None
    plan, (means, stds, _) = basis.plan, basis.statistics
    linear = {term[0][0]: at for at, term in enumerate(plan.factor_lists()) if _is_linear(term)}
    if len(linear) < len(plan.inputs) or not isinstance(basis.family, str):
        return None
    box = np.zeros((2, plan.n_features))
    for column, at in linear.items():
        box[:, column] = means[at] + np.sqrt(3) * stds[at] * np.array([-1, 1])
    return box


def _is_linear(term: list[tuple[int, int]]) -> bool:
    return len(term) == 1 and term[0][1] == 1


def _check_inputs(box: np.ndarray, inputs: np.ndarray) -> None:
    """x is rounded too, which loses the bits that the ends of its range share."""
    size, radius = abs(box).max(axis=0), box[1] / 2 - box[0] / 2
    is_lost = (size > 2**EXPORTED_LOSS * radius) & (radius > 0)
    is_lost |= [not suits_float32(each) for each in size]
    for column in inputs[is_lost[inputs]][:1]:
        low, high = box[:, column]
        raise _refusal(f"it cannot place input {column} finely enough between {low} and {high}")


def _largest(
    basis: Expansion, coef: np.ndarray, intercept: np.ndarray, box: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The largest size of each term, and of each output, at some points of the box."""
    # Sines crowd towards the ends, where polynomials are largest.
    t = np.sin(np.random.default_rng(0).uniform(-np.pi, np.pi, (_SAMPLED_ROWS, box.shape[1])))
    points = box[0] * (1 - t) / 2 + box[1] * (1 + t) / 2
    sizes, values = np.zeros(basis.n_terms), np.zeros(len(coef))
    step = _VALUES_IN_A_BLOCK // max(basis.n_terms, 1) + 1
    for start in range(0, len(points), step):
        terms = basis.expand(points[start : start + step])
        sizes = np.maximum(sizes, abs(terms).max(axis=0))
        values = np.maximum(values, abs(terms @ coef.T + intercept).max(axis=0))
    return sizes, values


def _refusal(cause: str) -> ValueError:
    return ValueError(f"float32 cannot hold this polynomial: {cause}. Keep it in float64")
