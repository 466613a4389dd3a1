"""What is particular to the CUDA kernels, on a GPU or under the simulator."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from polycore import Basis, operations
from polycore.kernels.interface import Terms
from tests import oracle
from tests.hazards import Hazard
from tests.oracle import assert_close
from tests.strategies import sample

pytestmark = pytest.mark.needs("runs_cuda_kernels")


@contextlib.contextmanager
def space_on(device):
    """The space of a simulated GPU, and the function that sends an array there."""
    from tests import simulator  # isort: skip  # first: it stands in for CuPy
    from polycore.arrays.cupy_space import CupySpace

    with simulator.using(device):
        yield CupySpace(), simulator.cupy.asarray


@pytest.mark.parametrize(
    ("n", "d", "degree"), [(37, 2, 2), (3, 24, 2), (6, 2, 25), (5, 5, 4), (2, 90, 1)]
)
def test_many_tiles_panels_and_stages(interface, n, d, degree):
    expansion, x = interface(d, degree=degree), sample((n, d)) / 1.2
    terms = oracle.expand(x, degree=degree)
    g = sample(terms.shape, seed=1)
    assert_close(expansion.expand(x), terms)
    assert_close(expansion.vjp(x, g), oracle.vjp(x, g, degree=degree))
    assert_array_equal(expansion.vjp(x, g), expansion.vjp(x, g))
    expansion.update(x)
    assert_close(expansion.statistics(), oracle.statistics(x, degree=degree))


@pytest.mark.parametrize("outputs", [(), (3,), (7,), (20,)])
def test_evaluate_and_jacobian(interface, outputs):
    expansion, x, coef = interface(3, degree=3), sample((13, 3)), sample((19, *outputs))
    assert_close(expansion.call("evaluate", x, coef), oracle.expand(x, degree=3) @ coef)
    assert_close(expansion.call("jacobian", x), oracle.jacobian(x, degree=3))


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("outputs", [1, 8])
def test_gradients_of_evaluate(interface, outputs):
    expansion = interface(4, degree=3)
    x, weights, g = sample((27, 4)), sample((outputs, 34)), sample((27, outputs), seed=1)
    expansion.update(x)
    with space_on(interface.gpu) as (space, send):
        terms = Terms(expansion.basis.plan, send(x), expansion.standardizer.statistics)
        for_x, for_weights = operations.evaluate_gradients(space, terms, send(weights), send(g))
    means, stds = oracle.statistics(x, degree=3)
    assert_close(for_x, oracle.vjp(x, g @ weights / stds, degree=3))
    assert_close(for_weights, g.T @ ((oracle.expand(x, degree=3) - means) / stds))


@pytest.mark.needs("gpu")
def test_evaluate_with_two_threads_to_a_group(interface):
    """Only then does no barrier of the tree part one round of outputs from the next."""
    x, weights = sample((4, 2)), sample((7, 5))
    with space_on((2, interface.gpu[1])) as (space, send):
        out = operations.evaluate(space, Terms(Basis(2, 2).plan, send(x)), send(weights))
    assert_close(out, oracle.expand(x, degree=2) @ weights.T)


@pytest.mark.needs("gpu")
def test_new_strides_need_no_new_build(interface):
    from polycore.kernels.cuda import launch

    expansion, builds = interface(3, degree=2), set()
    for length in (2, 3, 4):
        x, g = sample((18, length, 3))[:, -1], sample((18, 9, length))[..., 0]
        assert g.size >= launch.SPECIALIZED_WORK
        assert_close(expansion.expand(x), oracle.expand(x, degree=2))
        assert_close(expansion.vjp(x, g), oracle.vjp(x, g, degree=2))
        builds.add(launch._load.cache_info().currsize)
    assert len(builds) == 1


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(("start", "stride"), [(0, 12), (4, 16)])
def test_misaligned_arrays_are_refused(interface, start, stride):
    x, expansion = np.ndarray((5, 1), "d", np.zeros(99), start, (stride, 8)), interface(1, degree=1)
    for arguments in [("expand", x), ("update", x.view(np.int64)), ("vjp", np.ones((5, 1)), x)]:
        with pytest.raises(ValueError, match="expected multiples of its item size, 8"):
            expansion.call(*arguments)
    assert_array_equal(expansion.expand(np.ndarray((1, 1), "d", np.ones(9), 0, (12, 4))), [[1]])


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_round_to_nearest_even(interface, dtype):
    special = np.array([np.inf, -np.inf, np.nan, 0, 255.9, 256, 2**-12, 2**-24], dtype)
    x = np.concatenate([np.arange(0, 2**16, 97, np.uint16).view(dtype), special])[:, None]
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        expected = np.hstack([wide, wide * wide]).astype(dtype)
        actual = interface(1, degree=2).expand(x)
        assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda cuda, memory, thread: memory.__setitem__(0, thread), "race"),
        (lambda cuda, memory, thread: memory[thread], "before it is written"),
        (lambda cuda, memory, thread: memory[4], "outside"),
        (lambda cuda, memory, thread: thread and cuda.syncthreads(), "different barriers"),
    ],
)
def test_the_simulator_reports_hazards(interface, body, message):
    from tests import simulator  # isort: skip
    from polycore.kernels.cuda import tiles

    def kernel():
        body(tiles.cuda, tiles.cuda.shared.array(0, "float32", 16), tiles.cuda.threadIdx.x)

    with pytest.raises(Hazard, match=message), simulator.using(interface.gpu) as gpu:
        gpu.launch((kernel, ()), (1, 1), 3, 16, 0, ())
