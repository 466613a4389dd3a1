"""The triangular factor of a design, from its Gram matrix where that loses nothing of use."""

import numpy as np

from polycore.fitting import passes
from polycore.fitting.passes import Design, Runner
from polycore.fitting.selection.sample import Sample

_WORST_CONDITION = 1e8  # of a Gram matrix: sums of squares then keep eight digits


def triangle(design: Design, width: int, sample: Sample, n_rows: int, run: Runner) -> np.ndarray:
    """The R of the design's QR decomposition, or the design itself while that is wide."""
    # A Gram matrix takes a quarter of the time, and the sample shows whether to try it.
    if n_rows > 4 * max(len(sample.x), width):
        step = passes.gram(design, width)
        # A squared t statistic is n times a relative change in a sum of squares.
        worst = min(_WORST_CONDITION, 1e15 / n_rows)
        if len(sample.x) < 2 * width or _root(step.run(sample.rows), worst) is not None:
            root = _root(run(step), worst)
            if root is not None:
                return root
    return run(passes.triangle(design, width))


def _root(gram: np.ndarray, worst_condition: float) -> np.ndarray | None:
    sizes = np.sqrt(gram.diagonal())
    if not (np.isfinite(gram).all() and sizes.min() > 1e-100):
        return None
    unit = gram / sizes / sizes[:, None]
    if np.linalg.eigvalsh(unit)[0] * worst_condition < 1:
        return None
    return np.linalg.cholesky(unit, upper=True) * sizes
