"""Which combinations of terms the rows settle. Neither weights nor targets have a say in that.

Terms that are independent on a sample are independent on all rows. A relation among them is
checked on all rows, and those that break it join the sample. Relations are sought in float64, and
in decimals if that leaves any doubt.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.fitting import limits, passes
from polycore.fitting.model import rewriting
from polycore.fitting.passes import Runner
from polycore.fitting.solve.frame import Frame
from polycore.fitting.solve.relations import Relations, float_relations
from polycore.fitting.solve.rounding import Columns
from polycore.fitting.solve.wide_relations import wide_relations

_MOST_ROUNDS = 30
_SKEWED = 30  # typical distances in a range
_CANCELLED = 1e-5  # of its parts, for a sum that is 0 but for the rounding of float32 inputs
_SAMPLE_COPIES = 8  # arrays the size of the sample's design


class Structure(NamedTuple):
    powers: Frame  # about a row of the data, in units of typical distances from it
    is_skewed: bool
    # (P, rank), orthonormal and by degree, for `powers`; None if the free terms are independent.
    # A fit within their span has the lowest degree, and then the smallest norm in each degree.
    span: np.ndarray | None
    degrees: np.ndarray  # of its columns
    is_settled: np.ndarray  # by term, for its coefficient in the user's units
    copies: list[int]  # inputs that are linear in others, but only up to rounding
    blur: float  # how far they are off, beside their typical distances


def of_independent_terms(frame: Frame, run: Runner) -> Structure:
    sample = run(passes.sample(200, frame.basis.n_features))
    columns = Columns(sample, frame.varies, frame.can_shift)
    return _structure(frame, sample, columns, None, frame.degrees[frame.free], frame.is_free)


def find(frame: Frame, n_rows: int, run: Runner) -> Structure:
    n_terms, count = frame.basis.n_terms, 3 * len(frame.free) + 200
    limits.check_memory(_SAMPLE_COPIES * min(count, n_rows) * n_terms, n_terms)
    sample = run(passes.sample(count + 1, frame.basis.n_features))
    found = _search(float_relations, frame, run, sample, count)
    found = found or _search(
        partial(wide_relations, n_rows), frame, run, sample, len(frame.free) + 32
    )
    if found is None:
        raise limits.OutOfReach(
            "it cannot be told which of these terms the rows settle. Round the inputs to the "
            "digits that they really have, drop any that nearly repeat others, or lower the degree."
        )
    return found


def _search(
    find_relations: Callable[[Frame, Columns, np.ndarray], Relations | None],
    frame: Frame,
    run: Runner,
    sample: np.ndarray,
    count: int,
) -> Structure | None:
    is_complete, sample = len(sample) <= count, sample[:count]
    for _ in range(_MOST_ROUNDS):
        with np.errstate(all="ignore"):
            columns = Columns(sample, frame.varies, frame.can_shift)
            relations = find_relations(frame, columns, sample)
        if relations is None:
            return None
        if relations.span is not None and not is_complete:
            wanted = partial(_breaks_any, columns, relations.breaks)
            others = run(passes.sample(count, frame.basis.n_terms + len(sample.T), wanted))
            larger = passes.distinct_rows(np.concatenate([sample, others]), len(sample) + count)
            if len(larger) > len(sample):
                sample = larger
                continue
        is_settled = _settled_terms(frame, columns, relations)
        return _structure(frame, sample, columns, relations.span, relations.degrees, is_settled)
    return None


def _breaks_any(
    columns: Columns, breaks: Callable[[np.ndarray], np.ndarray], x: np.ndarray
) -> np.ndarray:
    with np.errstate(all="ignore"):
        return columns.breaks_a_link(x) | breaks(x)


def _settled_terms(frame: Frame, columns: Columns, relations: Relations) -> np.ndarray:
    """The terms whose coefficients in plain powers owe nothing to how others share theirs.

    Terms that only repeat lower degrees are not settled, and count as absent.
    """
    if relations.span is None:
        return frame.is_free
    if relations.vanishing is None:
        return np.zeros(frame.basis.n_terms, bool)
    is_fitted = abs(relations.span).max(axis=1, initial=0) > _CANCELLED
    shared = np.hstack([relations.span[:, :0], *relations.vanishing()])
    shared = shared[:, ~shared[~is_fitted].any(axis=0)]
    terms, origin = rewriting.terms_of(frame.basis.plan), columns.origin / columns.scale
    held = {terms[at]: shared[at] for at in np.flatnonzero(shared.any(axis=1))}
    raw = rewriting.shifted(held, -origin)
    sizes = rewriting.shifted({t: abs(c) for t, c in held.items()}, abs(origin) + frame.can_shift)
    moved = {term for term in raw if not (abs(raw[term]) <= _CANCELLED * sizes[term]).all()}
    return is_fitted & [term not in moved for term in terms]


def _structure(
    frame: Frame,
    sample: np.ndarray,
    columns: Columns,
    span: np.ndarray | None,
    degrees: np.ndarray,
    is_settled: np.ndarray,
) -> Structure:
    # Powers about a real row keep a relation's rounding as small as each row's own.
    sizes = abs(sample[:, ~columns.is_binary])
    ranks = sizes.argsort(axis=0, kind="stable").argsort(axis=0)
    center = sample[ranks.max(axis=1, initial=0).argmin()]
    with np.errstate(all="ignore"):
        reach = (frame.domain[1] - frame.domain[0]) / columns.scale
    powers = frame.in_powers(center, columns.scale)
    copies = columns.rounded_copies(sample)
    t, radii = columns.mapped(sample)
    blur = (radii / (1 + abs(t)))[:, copies].max(initial=0)
    return Structure(
        powers, bool((reach > _SKEWED)[frame.varies].any()), span, degrees, is_settled, copies, blur
    )
