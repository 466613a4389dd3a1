"""The rules that every interface keeps, and the inputs that other tools get wrong."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from tests import oracle
from tests.oracle import assert_close
from tests.strategies import bases, sample

needs = pytest.mark.needs
DTYPES = st.sampled_from([np.float32, np.float64])
ROWS = st.sampled_from([1, 5, 21])


@given(bases(), ROWS, DTYPES)
def test_values(interface, case, n, dtype):
    d, options = case
    x = sample((n, d), dtype)
    terms = interface(d, **options).expand(x)
    assert terms.dtype == dtype
    assert_close(terms, oracle.expand(x, **options), dtype)
    if options["family"] == "power" and options["domain"] is None:  # nothing cancels
        assert_allclose(terms, oracle.expand(x, **options), rtol=8 * np.finfo(dtype).eps)
    assert_array_equal(x, sample((n, d), dtype))


@needs("vjp")
@given(bases(), ROWS, DTYPES)
def test_derivatives(interface, case, n, dtype):
    d, options = case
    expansion, width = interface(d, **options), len(oracle.list_terms(d, **options))
    x, v, g = (sample((n, size), dtype, seed) for seed, size in enumerate([d, d, width]))
    assert_close(expansion.jvp(x, v), oracle.jvp(x, v, **options), dtype)
    assert_close(expansion.vjp(x, g), oracle.vjp(x, g, **options), dtype)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (np.float64([2, 3, 5]), {"degree": 2}, [2, 3, 5, 4, 6, 10, 9, 15, 25]),
        (np.float64([2, nan, 5]), {"degree": 2}, [2, nan, 5, 4, nan, 10, nan, nan, 25]),
        (np.float32([1e20, 2]), {"degree": 2}, np.float32([1e20, 2, inf, 2e20, 4])),
        (np.int16([200, 100]), {"degree": 2}, [200, 100, 40000, 20000, 10000]),
        (np.int64([2020]), {"degree": (6, 6)}, [6.7937289638464e19]),
        (np.bool_([1, 0]), {"degree": 2}, [1, 0, 1, 0, 0]),
        (np.float64([2, 3, 5]), {"terms": [(0,), (0, 2), (1, 1, 2)]}, [2, 10, 45]),
        (np.float64([2, 3]), {"degree": 3, "max_interaction": 1}, [2, 3, 4, 9, 8, 27]),
        (np.float64([2, 3]), {"degree": 4, "q_norm": 0.5}, [2, 3, 4, 6, 9, 8, 27, 16, 81]),
        (np.float64([2, 3]), {"degree": 0, "include_bias": True}, [1]),
        (np.float64([1]), {"degree": 25, "family": "legendre", "domain": (0, 1)}, [1] * 25),
    ],
)
def test_exact_values(interface, x, options, expected):
    assert_array_equal(interface(len(x), **options).expand(x[None]), [expected])


@needs("vjp")
def test_exact_derivatives(interface):
    assert interface(2, degree=2).vjp(np.float64([[0, 3]]), np.ones((1, 5))).tolist() == [[4, 7]]
    legendre, x = interface(1, degree=(3, 3), family="legendre"), np.float64([[0.5]])
    assert_close([legendre.expand(x), legendre.jvp(x, 2 * x)], [[[-0.4375]], [[0.375]]])
    gradient = interface(3, terms=[(0, 0), (1,)]).vjp(np.float64([[3, inf, nan]]), np.ones((1, 2)))
    assert gradient.tolist() == [[6, 1, 0]]


@needs("takes_any_rank")
@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 0, 3), (1, 2, 1, 2)])
def test_leading_axes(interface, leading):
    expansion, x, g = interface(3, degree=2), sample((*leading, 3)), sample((*leading, 9))
    assert_close(expansion.expand(x), oracle.expand(x, degree=2))
    if hasattr(expansion, "vjp"):
        assert_close(expansion.vjp(x, g), oracle.vjp(x, g, degree=2))


def test_memory_layouts(interface):
    expansion, x = interface(3, degree=3), sample((19, 3))
    for view in (np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2]):
        assert_array_equal(expansion.expand(view), expansion.expand(x))


def test_half_precision_is_rounded_once(interface):
    expansion, x = interface(2, degree=5), sample((9, 2), np.float16)
    terms = expansion.expand(x)
    assert terms.dtype == np.float16
    assert_array_equal(terms, expansion.expand(x.astype(np.float32)).astype(np.float16))


def test_bad_input_is_refused(interface):
    expansion = interface(3, degree=2)
    with pytest.raises(ValueError, match=r"4.*3|3.*4"):
        expansion.expand(np.ones((2, 4)))
    with pytest.raises((TypeError, ValueError), match=r"[Cc]omplex"):
        expansion.expand(np.ones((2, 3), complex))
    with pytest.raises(ValueError, match="2,656,615,625"):
        interface(500, degree=4).expand(np.ones((1, 500)))


@needs("update")
@given(bases(most_inputs=4, highest=4), st.integers(0, 23))
def test_standardization(interface, case, cut):
    d, options = case
    expansion, x = interface(d, **options), sample((23, d))
    expansion.update(x[:cut])
    expansion.update(x[cut:])
    means, stds = oracle.statistics(x, **options)
    assert_close(expansion.statistics(), [means, stds])
    assert_close(expansion.expand(x), (oracle.expand(x, **options) - means) / stds)


@needs("update", "vjp")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_standardized_derivatives(interface, dtype):
    expansion, x, g = interface(3, degree=2), sample((20, 3), dtype), sample((20, 9), dtype)
    expansion.update(x)
    _, stds = oracle.statistics(x, degree=2)
    assert_close(expansion.jvp(x, x), oracle.jvp(x, x, degree=2) / stds, dtype)
    assert_close(expansion.vjp(x, g), oracle.vjp(x, g / stds, degree=2), dtype)


def column(*values):
    return np.float32(values)[:, None]


@needs("update")
class TestHardStandardization:
    def test_off_until_updated(self, interface):
        assert_array_equal(interface(1, degree=2).statistics(), [[0, 0], [1, 1]])

    def test_large_offset(self, interface):
        expansion, x = interface(1, degree=2), column(10000, 10001, 10002)
        expansion.update(x)
        assert_allclose(expansion.statistics()[1], [0.8165, 16331.6], rtol=1e-5)
        assert_allclose(expansion.expand(x)[1], [0, -2 / 3 / 16331.6], atol=1e-8)

    @pytest.mark.parametrize("value", [1, 12345.678])
    def test_constant_term(self, interface, value):
        expansion, x = interface(1, degree=4), column(*[-value, value] * 3)
        expansion.update(x[:1])
        expansion.update(x[1:])
        assert expansion.statistics()[1][1::2].tolist() == [1, 1]
        assert_array_equal(expansion.expand(x)[:, 1::2], 0)

    def test_single_first_row(self, interface):
        expansion = interface(1, degree=2)
        expansion.update(column(1))
        expansion.update(column(2, 3))
        assert_allclose(
            expansion.statistics(), [[2, 14 / 3], [np.std([1, 2, 3]), np.std([1, 4, 9])]]
        )

    def test_reset(self, interface):
        expansion = interface(1, degree=2)
        expansion.update(column(1e4, 3e4, 5e4))
        expansion.update(column(0.1, 0.2, 0.3), reset=True)
        assert_allclose(np.array(expansion.statistics())[:, 1], [0.04667, 0.03300], rtol=1e-4)

    @pytest.mark.parametrize("degree", [3, 6])
    def test_huge_terms(self, interface, degree):
        expansion, x = interface(1, degree=degree), column(1e5, 1e7, 1e9)
        expansion.update(x)
        means, stds = oracle.statistics(x, degree=degree)
        assert_close(expansion.expand(x), (oracle.expand(x, degree=degree) - means) / stds, "f")

    def test_large_integers(self, interface):
        expansion, x = interface(1, degree=1), 1_700_000_000 + np.arange(3, dtype=np.int32)[:, None]
        expansion.update(x)
        assert_allclose(expansion.expand(x), column(-1.2247, 0, 1.2247), atol=1e-4)

    def test_tiny_values(self, interface):
        expansion, x = interface(1, degree=1), column(1e-9, 2e-9, 3e-9)
        expansion.update(x)
        assert_allclose(expansion.expand(x), column(-1.2247, 0, 1.2247), atol=1e-4)

    @pytest.mark.parametrize("bad", [[nan, 1], [-inf, 1], [1, nan]])
    @pytest.mark.parametrize("reset", [False, True])
    def test_bad_batch_changes_nothing(self, interface, bad, reset):
        expansion = interface(2, terms=[(0,), (0, 0)])
        expansion.update(sample((5, 2)))
        before = expansion.statistics()
        with pytest.raises(ValueError, match="NaN or infinity"):
            expansion.update(np.float64([[1, 2], bad]), reset=reset)
        assert_array_equal(expansion.statistics(), before)


@pytest.mark.parametrize("width", [3700, 2])
def test_a_domain_far_from_zero_in_float32(interface, width):
    """The domain's center is no float32, and a compiler must not fold away what it lacks."""
    expansion = interface(1, degree=2, domain=(1.7e9, 1.7e9 + width))
    if hasattr(interface, "narrows_input"):  # it cannot know that x was never wider
        with pytest.raises(ValueError, match="cannot tell apart"):
            expansion.expand(column(1.7e9))
    else:
        assert_close(expansion.expand(column(1.7e9)), [[-1, 1]], np.float32)


def test_halves_that_cannot_resolve_the_domain_are_refused(interface):
    with pytest.raises(ValueError, match="cannot tell apart"):
        interface(1, degree=2, domain=(2000, 2025)).expand(np.float16([[2010]]))
