"""The torch layers' CUDA route, on a GPU or on the emulator."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.func import jacfwd, jacrev
from torch.fx.experimental.proxy_tensor import make_fx

from polycore import Laguerre
from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear, functional, routes
from polycore.adapters.torch.cuda import CudaSpace
from tests import oracle
from tests.cuda_checks import every_job_large
from tests.oracle import assert_close
from tests.strategies import sample

pytestmark = pytest.mark.needs("takes_gpu_tensors")

HUGE = np.float32([[1e20], [2e20], [4e20]])  # their squares overflow float32
MEANS, STDS = oracle.statistics(HUGE, degree=2)
STANDARDIZED = (oracle.expand(HUGE, degree=2) - MEANS) / STDS


@pytest.fixture
def device(interface, monkeypatch):
    """Nothing may leave the kernels for the lowered form."""
    monkeypatch.setattr(routes, "_is_large", lambda expansion, x: True)
    for module in (functional, routes):
        monkeypatch.setattr(module, "lower", None)
    with interface.mode():
        yield interface.device


def huge_layer(device):
    layer, x = PolynomialExpansion(1, 2, device), torch.from_numpy(HUGE).to(device)
    layer.update_standardization(x)
    return layer, x


ROUTES = {
    "eager": lambda layer, x: layer,
    "operator": lambda layer, x: make_fx(layer)(x),
    "vmap": lambda layer, x: torch.vmap(layer),
}


@pytest.mark.parametrize("route", ROUTES)
def test_statistics_copied_in_get_their_precision(device, route):
    (source, x), layer = huge_layer(device), PolynomialExpansion(1, 2, device)
    call = ROUTES[route](layer, x)
    call(x)
    layer.means.data.copy_(source.means), layer.stds.data.copy_(source.stds)
    out = call(x.requires_grad_())
    assert_close(out.detach().cpu(), STANDARDIZED, "f")
    (gradient,) = torch.autograd.grad(out.sum(), x)
    assert_close(1e20 * gradient.cpu(), 1e20 * oracle.vjp(HUGE, [1 / STDS] * 3, degree=2), "f")


def test_statistics_lent_for_a_call_get_their_precision(device):
    (source, x), layer = huge_layer(device), PolynomialExpansion(1, 2, device)
    out = torch.func.functional_call(layer, source.state_dict(), x)
    assert_close(out.cpu(), STANDARDIZED, "f")


def test_a_layer_made_in_inference_mode_follows_updates(device):
    with torch.inference_mode():
        layer, x = huge_layer(device)
        assert_close(layer(x).cpu(), STANDARDIZED, "f")


def test_a_step_reads_nothing_back(device):
    layer, x = PolynomialLinear(2, 1, 2, device=device), torch.rand(5, 2, device=device)
    layer.stds.mul_(1e-30)
    with (
        mock.patch.object(CudaSpace, "to_host", None),
        mock.patch.multiple(torch.Tensor, item=None, tolist=None, numpy=None, __bool__=None),
    ):
        layer(x.requires_grad_()).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.needs("is_emulated")
@pytest.mark.parametrize("jobs", [contextlib.nullcontext, every_job_large])
def test_a_captured_call_follows_later_writes(device, jobs):
    from tests.emulator.arrays import capturing

    with jobs(), capturing() as replay:
        layer, x = PolynomialExpansion(1, 2), torch.from_numpy(HUGE)
        out = layer(x)
    layer.update_standardization(x)
    replay()
    assert_close(out, STANDARDIZED, "f")


@pytest.mark.needs("is_emulated")
def test_a_captured_step_follows_a_checkpoint_loaded_later(device):
    from tests.emulator.arrays import capturing

    options = {"degree": 2, "family": Laguerre(1), "domain": ([280, 1e5], [320, 1.02e5])}
    points, g = np.random.default_rng(0).uniform(*options["domain"], (9, 2)), sample((9, 5))
    trained, layer = (
        PolynomialExpansion(2, **options),
        PolynomialExpansion(2, 2, family=Laguerre(1)),
    )
    x = torch.from_numpy(points).requires_grad_()
    trained.update_standardization(x)
    with capturing() as replay:
        out = layer(x)
    layer.load_state_dict(trained.state_dict())
    replay()
    means, stds = oracle.statistics(points, **options)
    assert_close(out.detach(), (oracle.expand(points, **options) - means) / stds)
    (gradient,) = torch.autograd.grad(layer(x), x, torch.from_numpy(g))
    assert_close(gradient, oracle.vjp(points, g / stds, **options))


@pytest.mark.needs("is_emulated")
def test_backward_runs_on_the_stream_that_is_current_then(device):
    from tests.emulator.arrays import capturing

    x, cotangent = torch.tensor([3.0], requires_grad=True), torch.ones(2)
    out = PolynomialExpansion(1, 2)(x)
    with capturing() as replay:
        (gradient,) = torch.autograd.grad(out, x, cotangent, retain_graph=True)
    assert gradient.isnan().all()
    replay()
    assert gradient.tolist() == [7]


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_nested_transforms(device, outer, inner):
    layer, x = PolynomialExpansion(2, 3, device), sample((2, 2))
    hessian = torch.vmap(outer(inner(layer)))(torch.from_numpy(x).to(device))
    assert_close(hessian.cpu(), oracle.hessian(x, degree=3))


def test_a_loss_on_the_laplacian(device):
    layer, points = PolynomialLinear(2, 1, 4, device=device, dtype=torch.float64), sample((6, 2))
    x = torch.from_numpy(np.asfortranarray(points)).to(device).requires_grad_()
    layer.laplacian(x).sum().backward()
    weight = layer.weight.detach().cpu().numpy()[0]
    assert_close(layer.weight.grad[0].cpu(), oracle.laplacian(points, degree=4).sum(0))
    third = [sum(oracle.derivative(points, (i, j, j), degree=4) for j in (0, 1)) for i in (0, 1)]
    assert_close(x.grad.T.cpu(), third @ weight)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_update_does_not_reach_a_pending_backward_pass(device, create_graph):
    layer, x = PolynomialExpansion(3, 2, device), torch.from_numpy(sample((9, 3))).to(device)
    out = layer(x.requires_grad_())
    layer.update_standardization(x)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=create_graph)
    assert_close(gradient.detach().cpu(), oracle.jacobian(sample((9, 3)), degree=2).sum(axis=1))


@pytest.mark.parametrize("outputs", [2, 9])
def test_polynomial_linear(device, outputs):
    layer = PolynomialLinear(3, outputs, 2, bias=False, device=device, dtype=torch.float64)
    points, cotangent = sample((19, 3)), sample((19, outputs), seed=1)
    x, g = (torch.from_numpy(each).to(device) for each in (points, cotangent))
    layer.update_standardization(x)
    out = layer(x.requires_grad_())
    out.backward(g)
    (means, stds), weight = oracle.statistics(points, degree=2), layer.weight.detach().cpu().numpy()
    terms = (oracle.expand(points, degree=2) - means) / stds
    assert_close(out.detach().cpu(), terms @ weight.T)
    assert_close(x.grad.cpu(), oracle.vjp(points, cotangent @ weight / stds, degree=2))
    assert_close(layer.weight.grad.cpu(), cotangent.T @ terms)
