"""The relations among terms on a sample of rows, where float64 shows them beyond doubt."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from polycore.basis import Basis
from polycore.fitting.solve.frame import Frame
from polycore.fitting.solve.rounding import Columns

_ARITHMETIC = 1e-14  # the error in a combination of unit columns, for each unit of its coefficients
# Higher degrees of a direction this faint are too faint to tell from a relation.
_FAINT = 1e-6
_STRAY = 1e-10  # a coefficient this much below a relation's largest is an error of arithmetic
_HOLDS = 1e-8  # of the sizes of its terms, for a relation in one row


class Relations(NamedTuple):
    span: np.ndarray | None  # see `polycore.fitting.dependence.Structure`
    degrees: np.ndarray
    breaks: Callable[[np.ndarray], np.ndarray]  # by row of x
    # Polynomials that vanish on the rows, in blocks of (P, count); None if they are too many.
    vanishing: Callable[[], list[np.ndarray]] | None


class _Dependence(NamedTuple):
    """terms[:, dependent] = terms[:, kept] @ coef"""

    kept: np.ndarray
    dependent: np.ndarray
    coef: np.ndarray


def float_relations(frame: Frame, columns: Columns, x: np.ndarray) -> Relations | None:
    """Pivoted QR, a degree at a time, of rows and columns that are scaled to like sizes."""
    basis = frame.plain_powers()
    t, radii = columns.mapped(x)
    signs = np.random.default_rng(0).standard_normal(t.shape)
    design = basis.expand(columns.linked(t))
    noise = basis.expand(columns.linked(t + radii * signs)) - design
    row_sizes = abs(design).max(axis=1, keepdims=True, initial=np.finfo(np.float64).tiny)
    if not np.isfinite(noise).all():
        return None
    design /= row_sizes
    noise /= row_sizes

    elimination = _Elimination(design, noise)
    blocks, found, is_listed = [], [], True
    for degree in np.unique(frame.degrees[frame.free]):
        terms = frame.free[frame.degrees[frame.free] == degree]
        if (block := elimination.filling_span(terms)) is not None:
            blocks.append((degree, terms, block))
            is_listed = not block.size
            break
        if (dependence := elimination.add(terms)) is None:
            return None
        is_own = frame.degrees[dependence.kept] == degree
        own = np.concatenate([dependence.kept[is_own], dependence.dependent])
        blocks.append((degree, own, _row_span(dependence.coef[is_own])))
        found += [dependence] * (len(dependence.dependent) > 0)
    breaks = partial(_breaks, basis, columns, found)
    vanishing = partial(_vanishing, basis.n_terms, found) if is_listed else None
    return None if breaks(x).any() else assemble(frame, blocks, breaks, vanishing)


def _vanishing(n_terms: int, found: list[_Dependence]) -> list[np.ndarray]:
    blocks = [np.zeros((n_terms, len(each.dependent))) for each in found]
    for block, (kept, dependent, coef) in zip(blocks, found, strict=True):
        block[kept], block[dependent, np.arange(len(dependent))] = -coef, 1
    return blocks


def assemble(
    frame: Frame,
    blocks: list[tuple[int, np.ndarray, np.ndarray]],
    breaks: Callable[[np.ndarray], np.ndarray],
    vanishing: Callable[[], list[np.ndarray]] | None,
) -> Relations:
    """From each degree with its terms and the span of their settled combinations."""
    degrees = np.array([degree for degree, _, block in blocks for _ in block.T], int)
    if len(degrees) == len(frame.free):
        return Relations(None, degrees, breaks, vanishing)
    span = np.zeros((frame.basis.n_terms, len(degrees)))
    for degree, terms, block in blocks:
        span[np.ix_(terms, degrees == degree)] = block
    return Relations(span, degrees, breaks, vanishing)


class _Elimination:
    """The terms kept so far, as unit columns: `orthonormal = design[:, kept] @ inverse`."""

    def __init__(self, design: np.ndarray, noise: np.ndarray) -> None:
        self._design, self._noise = design, noise
        self._kept, self._sizes = np.empty(0, int), np.empty(0)
        self._orthonormal, self._inverse = design[:, :0], np.empty((0, 0))
        self._kept_noise = noise[:, :0]
        self._faintest = 1.0

    def filling_span(self, terms: np.ndarray) -> np.ndarray | None:
        """The span of these terms' rows, if they clearly fit whatever the kept terms leave."""
        room = len(self._design) - len(self._kept)
        if not room:
            return np.empty((len(terms), 0))
        if len(terms) <= room or self._faintest < _FAINT:
            return None
        rest = linalg.qr(self._orthonormal, check_finite=False)[0][:, len(self._kept) :]
        design = self._design[:, terms]
        span, root = linalg.qr(design.T @ rest, mode="economic", check_finite=False)
        inverse, is_singular = linalg.lapack.dtrtri(root)
        blur = _FAINT * np.linalg.norm(design) + np.linalg.norm(self._noise[:, terms])
        is_clear = not is_singular and np.linalg.norm(inverse) * blur < np.sqrt(len(design))
        return span if is_clear else None

    def add(self, terms: np.ndarray) -> _Dependence | None:
        """Keeps those of these terms that add a direction; None if that is unclear."""
        rest, noise = self._design[:, terms], self._noise[:, terms]
        sizes = _norms(rest)
        sizes[sizes == 0] = 1
        rest /= sizes
        noise /= sizes
        parts = np.zeros((len(self._kept), len(terms)))
        for _ in range(2):  # the second sweep removes the rounding of the first
            part = self._orthonormal.T @ rest
            rest -= self._orthonormal @ part
            parts += part
        earlier = self._inverse @ parts
        noise_left = noise - self._kept_noise @ earlier
        new, root, order = linalg.qr(rest, mode="economic", pivoting=True, check_finite=False)
        pivots = abs(root.diagonal())[: len(rest) - len(self._kept)]
        count = _leading(pivots > _ARITHMETIC)
        inverse = linalg.lapack.dtrtri(root[:count, :count])[0] if count else root[:0, :0]
        columns = np.concatenate([-earlier[:, order[:count]] @ inverse, inverse])
        count = _leading(_blur(noise_left[:, order[:count]] @ inverse, columns) < 1)
        kept, dependent, inverse = order[:count], order[count:], inverse[:count, :count]

        own = inverse @ root[:count, count:]
        coef = np.concatenate([earlier[:, dependent] - earlier[:, kept] @ own, own])
        blur = _blur(noise_left[:, dependent] - noise_left[:, kept] @ own, coef) + _ARITHMETIC
        if len(dependent) and (
            self._faintest < _FAINT or (_norms(root[count:, count:]) > 4 * blur).any()
        ):
            return None
        self._faintest = min(self._faintest, pivots[:count].min(initial=1))
        self._inverse = np.column_stack(
            [
                np.concatenate([self._inverse, np.zeros((count, len(self._kept)))]),
                columns[: len(coef), :count],
            ]
        )
        self._orthonormal = np.column_stack([self._orthonormal, new[:, :count]])
        self._kept_noise = np.column_stack([self._kept_noise, noise[:, kept]])
        self._kept, self._sizes = (
            np.append(self._kept, terms[kept]),
            np.append(self._sizes, sizes[kept]),
        )
        coef[abs(coef) < _STRAY * abs(coef).max(axis=0, initial=1)] = 0
        return _Dependence(
            self._kept, terms[dependent], coef * sizes[dependent] / self._sizes[:, None]
        )


def _norms(matrix: np.ndarray) -> np.ndarray:
    """Of the columns, which may be too small to square."""
    units = abs(matrix).max(axis=0, initial=np.finfo(np.float64).tiny)
    return units * np.linalg.norm(matrix / units, axis=0)


def _blur(noise: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """How large rounding alone can make each of these combinations of unit columns."""
    return np.linalg.norm(noise, axis=0) + _ARITHMETIC * abs(coef).sum(axis=0)


def _leading(flags: np.ndarray) -> int:
    return int(np.logical_and.accumulate(flags).sum())


def _row_span(coef: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the rows of [I, coef]."""
    matrix = np.concatenate([np.eye(len(coef)), coef.T])
    if not coef.any():
        return matrix
    # With its largest rows first, pivoted QR keeps the digits of the small ones.
    order = np.argsort(-abs(matrix).max(axis=1), kind="stable")
    matrix[order] = linalg.qr(matrix[order], mode="economic", pivoting=True, check_finite=False)[0]
    return matrix


def _breaks(basis: Basis, columns: Columns, found: list[_Dependence], x: np.ndarray) -> np.ndarray:
    """By row: whether some relation fails beside the sizes of its own terms in that row."""
    is_broken = np.zeros(len(x), bool)
    if not found:
        return is_broken
    t, radii = columns.mapped(x)
    terms = basis.expand(columns.linked(t))
    sizes = columns.linked_sizes(abs(t) + np.minimum(columns.floor / columns.scale, 1))
    slack = basis.expand(sizes + 4 * radii) - (1 - _HOLDS) * basis.expand(sizes)
    for kept, dependent, coef in found:
        used = coef.any(axis=1)
        misses = abs(terms[:, dependent] - terms[:, kept[used]] @ coef[used])
        is_broken |= ~(misses <= slack[:, dependent] + slack[:, kept[used]] @ abs(coef[used])).all(
            axis=1
        )
    return is_broken
