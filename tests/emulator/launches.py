"""Makes any sweep's launches on any card, without running them or touching their arrays."""

import ml_dtypes  # noqa: F401  # it lets NumPy name bfloat16
import numpy as np

from polycore import Basis
from polycore.kernels.interface import Direction, Intervals, Statistics, Terms
from tests.emulator import libcuda
from tests.emulator.arrays import cupy, using

# The dtypes of x that each sweep takes. Weights never go with halves.
WIDE, ANY = ["float32", "float64"], ["float16", "bfloat16", "float32", "float64"]
DTYPES = {
    "expand": ANY,
    "pull_back": ANY,
    "evaluate_one": WIDE,
    "evaluate_many": WIDE,
    "pull_back_weighted": WIDE,
    "weight_gradient": WIDE,
    "moments": ANY,
}
# Rows, inputs and degree. Each has over 1,024 terms, and so the largest blocks.
SHAPES = {
    "general": (500, 44, 2),
    "specialized": (17_000, 44, 2),
    "general in the workspace": (7, 20_000, 1),
    "specialized in the workspace": (1000, 20_000, 1),
}


def launches(card, sweep, dtype, directions, shape):
    """The accepted launches of a call with a domain and statistics on the GPU, as in torch."""
    from polycore.arrays.cupy_space import CupySpace

    def matrix(*size):
        return cupy.asarray(np.empty(size, dtype))

    n, d, degree = shape
    plan, outputs = Basis(d, degree).plan, 1 if sweep == "evaluate_one" else 8
    x, wide = matrix(n, d), matrix(n, plan.n_terms)
    weights, few = matrix(outputs, plan.n_terms), matrix(n, outputs)
    ones, ends = cupy.asarray(np.ones(plan.n_terms)), cupy.empty((2, d), "d")
    terms = Terms(plan, x, Statistics(ones, ones), (Direction(x),) * directions, Intervals(ends))
    with using(card), libcuda.holding() as held:
        kernels = CupySpace().kernels
        match sweep:
            case "expand":
                kernels.expand(terms, wide)
            case "pull_back":
                kernels.pull_back(terms, wide, x)
            case "evaluate_one" | "evaluate_many":
                kernels.evaluate(terms, weights, few)
            case "pull_back_weighted":
                kernels.evaluate_gradients(terms, weights, few, x, None)
            case "weight_gradient":
                kernels.evaluate_gradients(terms, None, few, None, weights)
            case "moments":
                kernels.moments(terms)
    return [each for each in held if "prepare" not in each.module.entry.name]


def check_launches(card, sweep, dtype, directions, kind):
    """A launch beyond the card's registers, shared memory or grid raises."""
    made = launches(card, sweep, dtype, directions, SHAPES[kind])
    assert len(made) == (1 if dtype == "float64" or sweep == "moments" else 2)
    for each in made:
        assert "atom." not in each.module.ptx, "atomics would make sums differ from run to run"
        assert "workspace" not in kind or each.shared_bytes == 0
    if len(made) == 2 and "specialized" in kind:
        assert ".f64" not in made[0].module.ptx, "most cards are slow at float64"
