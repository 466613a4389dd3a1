"""What only the NumPy interface has: counts, powers, names, `out`, layouts and evaluation."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import polynomial

import polycore
from polycore import Basis, Standardizer
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import bases, sample


@settings(max_examples=300)
@given(bases(most_inputs=7, highest=7))
def test_count_and_powers_follow_itertools(case):
    d, options = case
    basis, terms = Basis(d, **options), oracle.list_terms(d, **options)
    assert basis.n_terms == len(terms)
    assert basis.powers.tolist() == [[term.count(j) for j in range(d)] for term in terms]
    assert pickle.loads(pickle.dumps(basis)) == basis


@settings(max_examples=150)
@given(
    bases(), st.sampled_from([1, 15, 16, 64, 83, 150]), st.sampled_from("CF"), st.sampled_from("fd")
)
def test_every_tiling_and_layout(case, n, order, dtype):
    d, options = case
    basis = Basis(d, **options)
    x, v, g = (np.asarray(sample((n, k), dtype, k), order=order) for k in (d, d, basis.n_terms))
    out = np.full(g.shape, np.nan, dtype, order)
    assert basis.expand(x, out=out) is out
    assert_close(out, oracle.expand(x, **options), dtype)
    assert_close(basis.jvp(x, v), oracle.jvp(x, v, **options), dtype)
    assert_close(basis.vjp(x, g), oracle.vjp(x, g, **options), dtype)
    assert_close(basis.jacobian(x), oracle.jacobian(x, **options), dtype)


@pytest.mark.parametrize(
    ("n", "d", "degree"), [(600_001, 2, 3), (37, 400, 2), (17, 5, 25), (2, 2, 300), (9001, 300, 1)]
)
def test_large_and_wide_shapes(n, d, degree):
    basis, x = Basis(d, degree), sample((n, d)) / 1.2
    expected = oracle.expand(x, degree=degree)
    assert_close(basis.expand(x), expected)
    # Euler: a term's derivative along x is its degree times the term.
    along_x = expected * [len(term) for term in oracle.list_terms(d, degree)]
    assert_close(basis.jvp(x, x), along_x)
    g = sample(expected.shape, seed=1)
    assert_close((basis.vjp(x, g) * x).sum(axis=1), (along_x * g).sum(axis=1))
    assert_close(basis.evaluate(x, g[0]), expected @ g[0])
    assert_close(Standardizer(basis).update(x).stds, oracle.statistics(x, degree=degree)[1])


@given(
    bases(),
    st.sampled_from([(), (3,), (70,), (2, 9), (0,)]),
    st.sampled_from([(), (1,), (5,), (40,)]),
)
def test_evaluate_is_expand_then_dot(case, leading, outputs):
    d, options = case
    basis = Basis(d, **options)
    x, coef = sample((*leading, d)), sample((basis.n_terms, *outputs), seed=1)
    assert_close(basis.evaluate(x, coef), oracle.expand(x, **options) @ coef)


def test_evaluate_has_the_dtype_of_a_dot_product():
    basis = Basis(1, 2)
    for first, second in ["ee", "ef", "ff", "fd", "df"]:
        result = basis.evaluate(np.full((1, 1), 3, first), np.ones(2, second))
        assert (result.dtype, result[0]) == (np.result_type(first, second), 12)


@pytest.mark.parametrize(
    ("family", "vander"),
    [
        ("legendre", polynomial.legendre.legvander),
        ("chebyshev", polynomial.chebyshev.chebvander),
        ("hermite", polynomial.hermite_e.hermevander),
    ],
)
def test_families_match_numpy_at_degree_50(family, vander):
    x = np.linspace(-1, 1, 501)
    expected = vander(x, 50)
    actual = polycore.expand(x[:, None], 50, family=family, include_bias=True)
    assert (abs(actual - expected).max(axis=0) <= 1e-12 * abs(expected).max(axis=0)).all()


def test_a_far_domain_keeps_float32_accuracy():
    x, options = np.float32([[2000.25], [2000.5]]), {"degree": 3, "domain": (2000.1, 2000.6)}
    assert_close(polycore.expand(x, **options), oracle.expand(x, **options), np.float32)


def test_cost_follows_the_terms_asked_for():
    x = sample((3, 10_000))
    terms = [(j, 7 * j, 9_999 - j, 9_999 - j) for j in range(50)]
    assert_close(polycore.expand(x, terms=terms), oracle.expand(x, terms=terms))
    powers = polycore.expand(x[:, :1000], 10, max_interaction=1)
    assert_close(powers, np.hstack([x[:, :1000] ** k for k in range(1, 11)]))
    assert Basis(300, (299, 300), interaction_only=True).expand(np.ones(300)).tolist() == [1] * 301


def test_jacobian_with_many_inputs():
    x, terms = sample((3, 1100)), [(5, 1099), (7, 7)]
    assert_close(Basis(1100, terms=terms).jacobian(x), oracle.jacobian(x, terms=terms))


def test_jacobian_keeps_nan_and_overflow_out_of_other_entries():
    np.testing.assert_array_equal(
        Basis(2, 2).jacobian([np.nan, 3.0]), [[1, 0], [0, 1], [np.nan, 0], [3, np.nan], [0, 6]]
    )
    assert Basis(1, 2).jacobian(np.float32([1e20])).tolist() == np.float32([[1], [2e20]]).tolist()


def _misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype({0: "Float64", 1: object}),
        np.ma.masked_invalid,
        lambda x: x.astype(">f8"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
        _misaligned,
    ],
)
def test_containers_give_what_a_clean_array_gives(wrap):
    basis, x, g = Basis(5, 2), sample((90, 5)), sample((90, 20))
    np.testing.assert_array_equal(basis.expand(wrap(x)), basis.expand(x))
    np.testing.assert_array_equal(basis.vjp(wrap(x), wrap(g)), basis.vjp(x, g))


@pytest.mark.parametrize("degree", [1, 3])
def test_the_layout_of_a_large_input_changes_no_bit(degree):
    basis, x = Basis(150, degree, max_interaction=1), sample((17_000, 150), np.float32)
    operands = {"expand": [x], "jvp": [x, x + 1], "vjp": [x, basis.expand(x + 1)]}
    for name, arrays in operands.items():
        method = getattr(basis, name)
        np.testing.assert_array_equal(method(*map(np.asfortranarray, arrays)), method(*arrays))


def test_gaps_in_nullable_columns_are_nan():
    frame = pd.DataFrame({"a": pd.array([None], "Int64"), "b": [2.0]})
    np.testing.assert_array_equal(polycore.expand(frame, 2), [[np.nan, 2, np.nan, np.nan, 4]])


def test_broadcast_and_memory_mapped_input(tmp_path):
    basis, x = Basis(3, 2), np.broadcast_to([2.0, 3.0, 5.0], (150, 3))
    np.save(tmp_path / "x.npy", x)
    for given_x in (x, np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert basis.expand(given_x).tolist() == [[2, 3, 5, 4, 6, 10, 9, 15, 25]] * 150
    assert basis.vjp(x, np.broadcast_to(1.0, (150, 9))).tolist() == [[13, 14, 16]] * 150


def test_out_may_be_any_view():
    basis, x = Basis(2, 2), sample((4, 20, 2))
    whole = np.full((20, 4, 7), 9.0)
    basis.expand(x, out=whole.swapaxes(0, 1)[..., 1:6])
    assert_close(whole.swapaxes(0, 1)[..., 1:6], oracle.expand(x, degree=2))
    assert (whole[..., [0, 6]] == 9).all()
    table = np.ones((80, 7))
    table[:, :2] = x.reshape(80, 2)
    basis.expand(table[:, :2], out=table[:, 2:])
    assert_close(table[:, 2:], oracle.expand(table[:, :2], degree=2))


def test_bad_arrays_are_refused():
    basis, x, shared = Basis(2, 2), np.ones((3, 2)), np.ones((3, 5))
    masked = np.ma.masked_equal([1.0, 2.0], 2)
    for error, message, call in [
        (ValueError, "masked", lambda: basis.expand(masked)),
        (ValueError, "masked", lambda: basis.expand([masked, masked])),
        (ValueError, "rectangular", lambda: basis.expand([[1, 2], [3]])),
        (TypeError, "real numbers", lambda: basis.expand(["1", "2"])),
        (TypeError, "column 1 has '2'", lambda: basis.expand(np.array([1, "2"], object))),
        (TypeError, "real numbers", lambda: basis.expand(np.zeros(2, "m8[M]"))),
        (ValueError, r"shape \(\)", lambda: polycore.expand(2.0, 2)),
        (ValueError, r"x\[:, None\]", lambda: Basis(1, 2).expand([1, 2, 3])),
        (ValueError, "overlaps", lambda: basis.expand(shared[:, :2], out=shared)),
        (ValueError, r"out has shape \(3, 2\)", lambda: basis.expand(x, out=x.copy())),
        (TypeError, "out has dtype float32", lambda: basis.expand(x, out=shared.astype("f"))),
        (ValueError, "read-only", lambda: basis.expand(x, out=np.broadcast_to(shared, (3, 5)))),
        (TypeError, "out is a list", lambda: basis.expand(x, out=[])),
        (ValueError, r"v has shape \(2, 2\)", lambda: basis.jvp(x, x[:2])),
        (ValueError, r"g has shape \(3, 2\)", lambda: basis.vjp(x, x)),
        (ValueError, r"coef has shape \(4,\)", lambda: basis.evaluate(x, np.ones(4))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (shared == 1).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "neither"),
        ({"degree": 2, "terms": [(0,)]}, ValueError, "both"),
        ({"degree": 2.5}, TypeError, "degree must be an integer"),
        ({"degree": True}, TypeError, "degree must be an integer"),
        ({"degree": -1}, ValueError, "at least 0"),
        ({"degree": 0}, ValueError, "no terms"),
        ({"degree": (3, 2)}, ValueError, "must not descend"),
        ({"degree": 2, "include_bias": "no"}, TypeError, "include_bias"),
        ({"degree": 2, "max_interaction": 0}, ValueError, "max_interaction"),
        ({"degree": 2, "family": "fourier"}, ValueError, "legendre"),
        ({"degree": 2, "domain": (1, 1)}, ValueError, "empty"),
        ({"degree": 2, "domain": (0, np.inf)}, ValueError, "finite"),
        ({"degree": 2, "domain": ([0, 0], 1)}, ValueError, "3 numbers"),
        ({"terms": [(0, 1), (1, 0)]}, ValueError, "duplicate"),
        ({"terms": [(3,)]}, ValueError, "unknown column 3"),
        ({"terms": [(-1,)]}, ValueError, "at least 0"),
        ({"terms": [0, 1]}, TypeError, "tuples"),
        ({"terms": []}, ValueError, "empty"),
        ({"terms": [()], "include_bias": True}, ValueError, "include_bias"),
        ({"terms": [(0, 0)], "interaction_only": True}, ValueError, "interaction_only"),
        ({"terms": [(0, 1)], "max_interaction": 1}, ValueError, "max_interaction"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        Basis(3, **options)


def test_limits():
    assert Basis(500, 4).n_terms == 2_656_615_625
    with pytest.raises(ValueError, match="degree 1,001"):
        polycore.expand([1.0], 1001)
    with pytest.raises(ValueError, match=r"about 1e\d+ terms.*x\[:, None\]"):
        polycore.expand(np.ones(100_000), 900)
    with pytest.raises(MemoryError, match="PiB"):
        Basis(100, 3).expand(np.broadcast_to(1.0, (10**10, 100)))


def test_a_basis_is_an_immutable_value():
    basis = Basis(2, 3, domain=(0, 1))
    assert {basis: 1}[Basis(2, (1, 3), domain=([0, 0], [1, 1]))] == 1
    assert basis != Basis(2, 3)
    with pytest.raises(AttributeError, match="immutable"):
        basis.n_features = 3
    size = len(pickle.dumps(basis))
    basis.expand([1.0, 2.0])
    assert len(pickle.dumps(basis)) == size


def test_names():
    assert Basis(2, 2, include_bias=True).names() == ["1", "x0", "x1", "x0^2", "x0 x1", "x1^2"]
    assert Basis(1, 2).names(["sepal length"]) == ["sepal length", "sepal length^2"]
    assert Basis(1, 2).names(["area m^2"]) == ["area m^2", "(area m^2)^2"]
    assert Basis(3, 2).names(["a", "b", "a b"])[2:6] == ["(a b)", "a^2", "a b", "a (a b)"]
    assert Basis(2, (2, 2), family="legendre").names(["a", "b"]) == [
        "P2(a)",
        "P1(a) P1(b)",
        "P2(b)",
    ]
    for names in (["a"], ["a", "a"]):
        with pytest.raises(ValueError, match="names has"):
            Basis(2, 2).names(names)


@settings(max_examples=200)
@given(st.lists(st.text("ab1 ^2()", max_size=4), min_size=1, max_size=4, unique=True))
def test_names_always_tell_terms_apart(inputs):
    names = Basis(len(inputs), 3, include_bias=True).names(inputs)
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("n", "d", "degree"), [(400_000, 4, 3), (3000, 16, 4), (1, 430, 3)])
def test_memory_is_the_output_and_a_twentieth(n, d, degree):
    basis, x = Basis(d, degree), sample((n, d), np.float32)
    basis.expand(x)
    tracemalloc.start()
    out = basis.expand(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 1.05 * out.nbytes


def test_standardizers_merge_and_pickle():
    basis, x = Basis(3, 3, include_bias=True), sample((5000, 3)) + 100
    first, second = Standardizer(basis).update(x[:7]), Standardizer(basis).update(x[7:4000])
    merged = pickle.loads(pickle.dumps(first.merge(second).merge(Standardizer(basis))))
    merged.update(x[4000:])
    means, stds = oracle.statistics(x, degree=3, include_bias=True)
    assert (merged.count, second.count) == (5000, 3993)
    np.testing.assert_allclose([merged.means, merged.stds], [means, stds], rtol=1e-12)
    with pytest.raises(ValueError, match="other has Basis"):
        merged.merge(Standardizer(Basis(3, 2)))


@pytest.mark.parametrize("unit", [1e-120, 1e120])
def test_deviations_whose_squares_leave_float64(unit):
    standardizer = Standardizer(Basis(1, 2)).update([[unit], [2 * unit]]).update([[3 * unit]])
    expected = [np.std([1, 2, 3]) * unit, np.std([1, 4, 9]) * unit**2]
    np.testing.assert_allclose(standardizer.stds, expected, rtol=1e-14)
