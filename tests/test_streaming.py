"""Large outputs are written past the caches, whole lines at a time."""

import numpy as np
import pytest

from polycore import Basis, Standardizer, thread_limit
from polycore.arrays import memory
from polycore.kernels.cpu.simd.streaming import STREAMED_BYTES
from tests import oracle

SHORT_ROWS = [("f4", 3, 3, False), ("f4", 7, 3, False), ("f8", 7, 2, False), ("f2", 7, 3, False)]
# With a last panel that is the longest, that is short, and that ends on a line.
LONG_ROWS = [("f4", 15, 2, False), ("f4", 7, 4, False), ("f4", 32, 2, False)]
LONG_ROWS += [("f8", 10, 3, False), ("f2", 15, 2, False), ("f4", 8, 3, True)]


@pytest.mark.parametrize(
    ("dtype", "inputs", "degree", "is_standardized", "order"),
    [(*case, order) for case in [*SHORT_ROWS, ("f4", 4, 3, True)] for order in "CF"]
    + [(*case, "C") for case in LONG_ROWS],
)
def test_every_value_is_written_and_nothing_beside(dtype, inputs, degree, is_standardized, order):
    expansion = Basis(inputs, degree)
    n_terms = expansion.n_terms
    most = (STREAMED_BYTES // np.dtype(dtype).itemsize // n_terms // 1792 + 3) * 1792
    x = np.random.default_rng(0).uniform(1, 2, (most, inputs)).astype(dtype)
    if is_standardized:
        x += 1e4  # which makes the arithmetic float64
        expansion = Standardizer(expansion).update(x)
    # A tenth of it is too small to be streamed.
    expected = np.concatenate([expansion.expand(part) for part in np.array_split(x, 10)])
    if not is_standardized and dtype != "f2":
        oracle.assert_close(expected[-9:], oracle.expand(x[-9:], degree=degree), dtype)
    expected = np.asarray(expected, order=order)
    frame = memory.empty((expected.size + 200,), dtype)
    # With an odd number of rows, the columns start at every place in a line.
    for threads, rows, start in [(1, most, 64), (2, most - 1, 64), (2, most - 47, 67)]:
        frame.fill(np.inf)
        out = frame[start : start + rows * n_terms].reshape(rows, n_terms, order=order)
        with thread_limit(threads):
            expansion.expand(x[:rows], out=out)
        assert np.array_equal(out, expected[:rows])
        assert np.isinf(frame[:start]).all()
        assert np.isinf(frame[start + out.size :]).all()


def test_derivatives_are_streamed_too():
    basis = Basis(15, 2)
    x, v = np.random.default_rng(0).random((2, STREAMED_BYTES // 4 // 130, 15), np.float32)
    parts = zip(np.array_split(x, 10), np.array_split(v, 10), strict=True)
    assert np.array_equal(basis.jvp(x, v), np.concatenate([basis.jvp(*part) for part in parts]))
