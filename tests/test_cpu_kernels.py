"""The builds of the CPU kernels, and the half types."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core import event
from numpy.testing import assert_array_equal

from polycore import Basis, Standardizer
from polycore.statistics.precision import exceeds_float32
from tests import oracle
from tests.oracle import assert_close
from tests.processes import run_python
from tests.strategies import bases, sample

HALVES = [np.float16, ml_dtypes.bfloat16]


def framed(values, order):
    """A copy inside a larger array of NaN, and that array."""
    frame = np.full(np.add(values.shape, 2), np.nan, values.dtype, order)
    frame[1:-1, 1:-1] = values
    return frame[1:-1, 1:-1], frame


# The first of these is taken a row at a time, and the second in the shortest tiles.
WIDE = st.sampled_from([(100, {"degree": 1}), (70, {"degree": 2, "max_interaction": 1})])


@pytest.mark.parametrize("dtype", "fd")
@given(
    bases(most_inputs=20, highest=2) | bases() | WIDE, st.integers(1, 300), st.sampled_from("CF")
)
def test_tiles_of_every_height_and_fill(dtype, case, n, order):
    d, options = case
    basis = Basis(d, **options)
    x, g = (np.asarray(sample((n, k), dtype, k), order=order) for k in (d, basis.n_terms))
    expected = oracle.expand(x, **options)
    assert_close(basis.expand(x), expected, dtype)
    out, frame = framed(g, order)
    basis.expand(framed(x, order)[0], out=out)
    assert_close(out, expected, dtype)
    assert np.isnan(frame).sum() == frame.size - out.size
    assert_close(basis.vjp(x, g), oracle.vjp(x, g, **options), dtype)


def test_another_number_of_rows_costs_no_build():
    """Loading a build from the disk takes Numba's compiler lock, just as compiling one does."""
    basis = Basis(3, 4)

    def use(n):
        x, coef = sample((n, 3)), np.ones(basis.n_terms)
        standardizer = Standardizer(basis).update(x)
        standardizer.vjp(x, standardizer.laplacian(x) * standardizer.evaluate(x, coef)[:, None])

    use(20_000)
    with event.install_recorder("numba:compiler_lock") as recorder:
        for n in (1, 2, 8, 100, 2000, 300_000):
            use(n)
    assert not recorder.buffer


def test_a_compiler_that_is_turned_off_is_named():
    code = """
        import polycore, pytest
        with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
            polycore.expand([2.0, 3.0], 2)
    """
    run_python(code, NUMBA_DISABLE_JIT="1")


def same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_read_and_rounded_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    # Times 1.5, half of all values are ties.
    partners = np.random.default_rng(0).permutation(every), np.full_like(every, 1.5)
    x = np.column_stack([every, *partners])
    a, b, c = x.astype(np.float32).T
    expected = np.column_stack([a, a * a, a * b, a * c]).astype(dtype)
    same_bits(Basis(3, terms=[(0,), (0, 0), (0, 1), (0, 2)]).expand(x), expected)
    rows = every.reshape(-1, 256)  # wide enough to be taken one at a time
    squares = (rows.astype(np.float32) ** 2).astype(dtype)
    same_bits(Basis(256, 2, max_interaction=1).expand(rows), np.hstack([rows, squares]))


@pytest.mark.parametrize("dtype", HALVES)
@given(bases(most_inputs=20, highest=2), st.sampled_from([3, 16, 150]), st.sampled_from("CF"))
def test_halves_equal_float32_rounded_once(dtype, case, n, order):
    d, options = case
    basis = Basis(d, **options)
    x, g = (np.asarray(sample((n, k), dtype, k), order=order) for k in (d, basis.n_terms))
    wide_x, wide_g = x.astype(np.float32), g.astype(np.float32)
    same_bits(basis.expand(x, out=np.empty_like(g)), basis.expand(wide_x).astype(dtype))
    same_bits(basis.vjp(x, g), basis.vjp(wide_x, wide_g).astype(dtype))


def test_halves_in_the_other_kernels():
    basis, x = Basis(3, 2), sample((20, 3), np.float16) + 100
    narrow, wide = (Standardizer(basis).update(each) for each in (x, x.astype(np.float32)))
    assert_array_equal([narrow.means, narrow.stds], [wide.means, wide.stds])
    assert exceeds_float32(narrow.means, narrow.stds).any()
    same_bits(narrow.expand(x), wide.expand(x.astype(np.float32)).astype(np.float16))
    same_bits(basis.jvp(x, x), basis.jvp(*[x.astype(np.float32)] * 2).astype(np.float16))


def test_a_processor_without_wide_vectors_or_half_instructions(tmp_path):
    run_python(
        """
        import numpy as np, polycore
        x = (np.arange(1700).reshape(100, 17) % 7).astype("float16")
        expected = np.hstack([x, x * x])
        assert (polycore.expand(x, 2, max_interaction=1) == expected).all()
        """,
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
