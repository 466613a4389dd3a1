"""Hypothesis strategies for bases and data."""

import numpy as np
from hypothesis import strategies as st

from polycore import Jacobi, Laguerre

FAMILIES = ["power", "power", "legendre", "chebyshev", "hermite", Jacobi(1.5, -0.5), Laguerre(0.5)]


@st.composite
def bases(draw, most_inputs=6, highest=5, families=FAMILIES):
    """(d, options) over every option."""
    d = draw(st.integers(1, most_inputs))
    options = {
        "include_bias": draw(st.booleans()),
        "family": draw(st.sampled_from(families)),
        "domain": draw(st.sampled_from([None, None, (-2, 3), ([-1.5] * d, list(range(1, d + 1)))])),
    }
    if draw(st.integers(0, 2)) == 0:
        term = st.lists(st.integers(0, d - 1), min_size=1, max_size=highest)
        return d, options | {"terms": draw(st.lists(term, min_size=1, max_size=12, unique_by=_key))}
    degree = draw(st.integers(1, highest))
    return d, options | {
        "degree": draw(st.just(degree) | st.tuples(st.integers(0, degree), st.just(degree))),
        "interaction_only": draw(st.integers(0, 3)) == 0,
        "max_interaction": draw(st.none() | st.integers(1, 4)),
        "q_norm": draw(st.sampled_from([None, None, None, 0.4, 0.5, 0.7, 0.9, 1])),
    }


def _key(term):
    return tuple(sorted(term))


def sample(shape, dtype=np.float64, seed=0):
    """Values in (-1.2, 1.2), a tenth of them exactly zero."""
    random = np.random.default_rng(seed)
    return (random.uniform(-1.2, 1.2, shape) * (random.random(shape) > 0.1)).astype(dtype)
