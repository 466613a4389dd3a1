"""Large calls on weighted terms, which run as code that is compiled for their terms."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Polynomial, Standardizer, thread_limit
from polycore.kernels.cpu.horner.launch import Routine, routine_for
from polycore.operations import FEWEST_COMPILED_ROWS
from tests import oracle
from tests.processes import run_python
from tests.strategies import sample

ROWS = FEWEST_COMPILED_ROWS + 5
OPTIONS = {"degree": 3, "family": "legendre", "domain": (-2, 3)}


def count_calls():
    hits, builds, *_ = routine_for.cache_info()
    return hits + builds


def count_routines():
    return sum(type(each) is Routine for each in gc.get_objects())


@pytest.mark.parametrize("center", [0, 300, 1e5])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_standardized_float32_values_keep_their_digits(center, outputs):
    options = {"degree": 4, "include_bias": True}
    x, coef = (center + 10 * sample((ROWS, 3))).astype("f"), sample((35, *outputs), "f")
    standardizer, before = Standardizer(Basis(3, **options)).update(x), count_calls()
    terms = (oracle.expand(x, **options) - standardizer.means) / standardizer.stds
    assert_allclose(standardizer.evaluate(x, coef), terms @ coef, atol=1e-5)
    assert count_calls() == before + 1


@pytest.mark.parametrize(("d", "outputs"), [(3, 1), (3, 2), (2, 3), (1, 1)])
def test_a_torch_layers_derivatives(d, outputs):
    import torch

    from polycore.adapters.torch import PolynomialLinear

    layer = PolynomialLinear(d, outputs, 3, family="legendre", domain=(-2, 3), dtype=torch.float64)
    x, v, g = sample((ROWS, d)), sample((ROWS, d), seed=1), sample((ROWS, outputs), seed=2)
    weight, (tx, tv, tg) = layer.requires_grad_(False).weight.numpy(), map(torch.tensor, (x, v, g))
    jacobian = np.einsum("npd,kp->nkd", oracle.jacobian(x, **OPTIONS), weight)
    hessian = np.einsum("npde,kp->nkde", oracle.hessian(x, **OPTIONS), weight)

    def pulled(points):
        return torch.func.vjp(layer, points)[1](tg)[0]

    for call, wanted in [
        (layer, oracle.expand(x, **OPTIONS) @ weight.T + layer.bias.numpy()),
        (layer.jacobian, jacobian),
        (layer.hessian, hessian),
        (layer.laplacian, np.einsum("nkdd->nk", hessian)),
        (lambda x: layer.derivative(x, (0, d - 1)), hessian[..., 0, -1]),
        (torch.vmap(torch.func.hessian(layer)), hessian),
        (torch.vmap(torch.func.jacfwd(torch.func.jacfwd(layer))), hessian),
        (lambda x: torch.func.jvp(layer, (x,), (tv,))[1], np.einsum("nkd,nd->nk", jacobian, v)),
        (pulled, np.einsum("nkd,nk->nd", jacobian, g)),
        (
            lambda x: torch.func.jvp(pulled, (x,), (tv,))[1],
            np.einsum("nkde,nk,ne->nd", hessian, g, v),
        ),
    ]:
        assert_allclose(call(tx), wanted, atol=1e-12)
    before = count_calls()
    layer.hessian(tx)
    assert count_calls() == before + 1


def test_copies_with_other_directions_than_the_axes():
    import torch

    from polycore.adapters.torch import PolynomialLinear

    layer = PolynomialLinear(2, 1, 4, dtype=torch.float64).requires_grad_(False)
    x, directions = sample((ROWS, 2)), np.array([[0.0, 1], [2, 0]])
    tangents = torch.tensor(directions)[:, None].expand(-1, ROWS, -1)
    along = torch.vmap(lambda v: torch.func.jvp(layer, (torch.tensor(x),), (v,))[1])(tangents)
    jacobian = np.einsum("npd,p->nd", oracle.jacobian(x, degree=4), layer.weight[0].numpy())
    assert_allclose(along[..., 0], directions @ jacobian.T, atol=1e-12)


def test_a_zero_in_a_direction_silences_nan():
    import torch

    from polycore.adapters.torch import PolynomialLinear

    layer = PolynomialLinear(2, 1, 6, max_interaction=1, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    x, v = torch.tensor([1, np.nan]).repeat(10**5, 1), torch.tensor([2.0, 0]).repeat(10**5, 1)
    assert (torch.func.jvp(layer, (x,), (v,))[1] == 42).all()


def test_jax_values_and_gradients():
    import jax

    from polycore.adapters.jax import evaluate

    basis, x, coef = Basis(3, **OPTIONS), sample((ROWS, 3), "f"), sample(19, "f", 1)
    before, both = count_calls(), jax.vmap(jax.value_and_grad(lambda x: evaluate(x, basis, coef)))
    value, gradient = jax.jit(both)(x)
    assert_allclose(value, oracle.expand(x, **OPTIONS) @ coef, atol=1e-5)
    assert_allclose(gradient, coef @ oracle.jacobian(x, **OPTIONS), atol=1e-5)
    assert count_calls() == before + 2


def test_small_calls_on_many_bases_build_nothing():
    before, x = count_calls(), sample((2000, 3))
    for degree in range(1, 9):
        Basis(3, degree).evaluate(x, np.ones(Basis(3, degree).n_terms))
    assert count_calls() == before


def test_another_number_of_rows_never_waits_for_numba():
    run_python("""
        import numpy as np, polycore
        from polycore.kernels.cpu.compiled import Kernel

        make = Kernel.__init__
        for dtype, sizes in [("f", (20_000, 8, 1)), ("d", (8, 20_000))]:
            Kernel.__init__ = make
            for rows in sizes:
                x, coef = np.ones((rows, 2), dtype), np.ones(14, dtype)
                assert (polycore.Basis(2, 4).evaluate(x, coef) == 14).all()
                Kernel.__init__ = None
    """)


def test_old_builds_are_freed_unless_a_polynomial_holds_them():
    routine_for.cache_clear()
    gc.collect()
    before, most = count_routines(), routine_for.cache_info().maxsize
    first = Polynomial(Basis(1, 2), [1, 1])
    assert first([2]) == 6
    for exponent in range(1, most + 9):
        assert Polynomial(Basis(1, terms=[(0,) * exponent]), [1])([2]) == 2.0**exponent
    assert count_routines() == before + most + 1
    assert first([3]) == 12


def _on_new_terms(degree):
    return Polynomial(Basis(2, terms=[(0,) * degree + (1,)]), [1])(np.full((300_000, 2), 2.0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_build_and_run_at_once():
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(_on_new_terms, [20, 20, 21, 22, 23, 24])
        with multiprocessing.get_context("fork").Pool(1) as child:
            assert (child.apply_async(_on_new_terms, [30]).get(300) == 2.0**31).all()
        assert [set(each) for each in found] == [{2.0**e} for e in (21, 21, 22, 23, 24, 25)]


def test_the_bits_do_not_depend_on_the_threads():
    p, x = Polynomial(Basis(3, 5), sample(55)), sample((100_001, 3))
    with thread_limit(1):
        alone = p.derivatives(x)
    for actual, wanted in zip(p.derivatives(x), alone, strict=True):
        assert_array_equal(actual, wanted)
