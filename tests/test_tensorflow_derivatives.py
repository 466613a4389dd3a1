"""Drawn nestings of TensorFlow's ways to differentiate, compared with plain TensorFlow.

Each transformation turns a function (n, 2) -> (n, 2) that acts row by row into another such
function, so they nest in any order. The expected value comes from plain operations and eager
tapes alone, which TensorFlow gets right at any depth.
"""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

from polycore import Basis
from polycore.adapters.keras import PolynomialExpansion
from polycore.adapters.tensorflow import expand
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import sample

MIX = np.array([[0.7, -0.4], [0.2, 0.9]])
# With LARGE rows, even an eighth of a batch runs the kernels at degree 4.
SMALL, LARGE = 8, 8000


def recorded(f, x, **options):
    with tf.GradientTape(**options) as tape:
        tape.watch(x)
        out = f(x)
    return tape, out


def gradient(f):
    def transformed(x):
        tape, out = recorded(lambda x: f(x) * MIX[0], x)
        return tf.convert_to_tensor(tape.gradient(out, x))

    return transformed


def jacobian(f):
    def transformed(x):
        tape, out = recorded(lambda x: tf.reduce_sum(f(x), 0), x)
        return tf.reduce_sum(tape.jacobian(out, x) * MIX[0, :, None, None], 0)

    return transformed


def batch_jacobian(f):
    def transformed(x):
        tape, out = recorded(f, x)
        return tf.reduce_sum(tape.batch_jacobian(out, x) * MIX[0, :, None], 1)

    return transformed


def forward(f):
    def transformed(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            out = f(x)
        return accumulator.jvp(out)

    return transformed


def forward_by_tapes(f):
    def transformed(x):
        def pull_back(cotangent):
            tape, out = recorded(f, x)
            return tape.gradient(out, x, cotangent)

        tape, pulled = recorded(pull_back, cotangent := tf.ones(x.shape, x.dtype))
        return tape.gradient(pulled, cotangent, tf.cos(x))

    return transformed


def map_rows(f):
    return lambda x: tf.vectorized_map(lambda row: f(row[None])[0], x)


def map_halves(f):
    return lambda x: tf.reshape(tf.vectorized_map(f, tf.reshape(x, [2, -1, 2])), [-1, 2])


def inner_function(f):
    return tf.function(f, autograph=False)


BY_TAPES = {
    gradient: gradient,
    jacobian: gradient,
    batch_jacobian: gradient,
    forward: forward_by_tapes,
    map_rows: lambda f: f,
    map_halves: lambda f: f,
    inner_function: lambda f: f,
}


class Nesting(NamedTuple):
    steps: tuple  # the innermost first
    context: str = "graph"
    is_open: bool = False  # whether the graph leaves the number of rows open
    rows: int = SMALL
    degree: int = 4
    has_statistics: bool = False
    has_domain: bool = False
    lowered: bool = False

    def terms(self):
        """Ours, and the same in plain operations."""
        domain = ([-2, -1], [3, 2]) if self.has_domain else None
        basis = Basis(2, self.degree, domain=domain)
        means, stds = sample(basis.n_terms, seed=1), 2 + sample(basis.n_terms, seed=2)
        statistics = (means, stds) if self.has_statistics else None

        def plain(x):
            t = (x - 0.5) / np.array([2.5, 1.5]) if self.has_domain else x
            terms = [
                functools.reduce(tf.multiply, [t @ np.eye(2)[:, [column]] for column in term])
                for term in oracle.list_terms(2, self.degree)
            ]
            return (tf.concat(terms, 1) - means) / stds if statistics else tf.concat(terms, 1)

        return lambda x: expand(x, basis, statistics=statistics, lowered=self.lowered), plain

    def run(self, terms):
        def f(x):
            out = terms(x)
            return tf.sin(out @ sample((out.shape[-1], 2), seed=3) / 2)

        for step in self.steps:
            f = step(f)
        if self.context != "eager":
            signature = [tf.TensorSpec([None if self.is_open else self.rows, 2], tf.float64)]
            f = tf.function(f, signature, autograph=False, jit_compile=self.context == "xla")
        return f(tf.constant(sample((self.rows, 2))))

    def check(self, terms):
        by_tapes = self._replace(steps=[BY_TAPES[step] for step in self.steps], context="eager")
        expected = by_tapes.run(self.terms()[1])
        assert np.abs(expected).max() > 1e-6
        assert_close(self.run(terms), expected)


NESTINGS = st.builds(
    Nesting,
    st.lists(st.sampled_from(list(BY_TAPES)), min_size=1, max_size=3).map(tuple),
    st.sampled_from(["graph", "eager", "xla", "graph"]),
    st.booleans(),
    st.sampled_from([SMALL, LARGE]),
    st.sampled_from([4, 1, 4]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([False, False, True]),
)


@settings(max_examples=24)
@example(Nesting((gradient,), is_open=True))
@example(Nesting((forward, forward, gradient), "eager"))
@example(Nesting((gradient, gradient), "xla", is_open=True, rows=LARGE, has_domain=True))
@example(Nesting((jacobian, batch_jacobian), is_open=True, has_statistics=True))
@given(NESTINGS)
def test_drawn_nestings_equal_plain_tensorflow(nesting):
    ours, plain = nesting.terms()
    try:
        nesting.check(ours)
    except AssertionError:
        raise
    except Exception:
        try:
            nesting.check(plain)
        except Exception:
            reject()  # TensorFlow cannot do this with its own operations either
        raise


@pytest.mark.parametrize("outer", [gradient, batch_jacobian, forward, map_rows])
@pytest.mark.parametrize("inner", [gradient, jacobian, batch_jacobian, map_rows])
def test_pairs_in_a_small_graph(inner, outer):
    nesting = Nesting((inner, outer), degree=2)
    nesting.check(nesting.terms()[0])


@pytest.mark.parametrize("rows", [32, 6000])
@pytest.mark.parametrize(
    "make",
    [
        lambda: functools.partial(expand, basis=Basis(1, 3)),
        lambda: PolynomialExpansion(3),
        lambda: PolynomialExpansion(3, lowered=True),
    ],
    ids=["function", "layer", "lowered layer"],
)
def test_the_gradient_of_a_batch_jacobian(make, rows):
    terms = make()

    def slopes(x):
        tape, out = recorded(terms, x)
        return tf.reduce_sum(tape.batch_jacobian(out, x))

    @tf.function(autograph=False)
    def curvature(x):
        tape, total = recorded(slopes, x)
        return tape.gradient(total, x)

    assert (curvature(tf.fill((rows, 1), 2.0)).numpy() == 2 + 6 * 2).all()


def test_the_jacobian_of_a_map_at_degree_one():
    @tf.function(input_signature=[tf.TensorSpec([None, 2])], autograph=False)
    def matrix(x):
        tape, out = recorded(map_rows(functools.partial(expand, basis=Basis(2, 1))), x)
        return tape.jacobian(out, x)

    assert_close(tf.reshape(matrix(tf.ones((3, 2))), (6, 6)), np.eye(6))
