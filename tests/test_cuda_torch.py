"""The torch layers' CUDA route, on a GPU or under the simulator."""

import copy
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear, scalings
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import sample

pytestmark = pytest.mark.needs("takes_gpu_tensors")

HUGE = np.float32([[1e20], [2e20], [4e20]])  # their squares overflow float32
MEANS, STDS = oracle.statistics(HUGE, degree=2)
STANDARDIZED = (oracle.expand(HUGE, degree=2) - MEANS) / STDS


@pytest.fixture
def device(interface):
    with interface.mode():
        yield interface.device


@pytest.fixture
def reads():
    """Each of these would wait for the GPU."""
    with mock.patch.object(scalings, "on_host", wraps=scalings.on_host) as spy:
        yield spy


def huge_layer(device):
    layer, x = PolynomialExpansion(1, 2, device), torch.from_numpy(HUGE).to(device)
    layer.update_standardization(x)
    return layer, x


ROUTES = {
    "eager": lambda layer, x: layer,
    "operator": lambda layer, x: make_fx(layer)(x),
    "lowered": lambda layer, x: torch.vmap(layer),
}


@pytest.mark.parametrize("route", ROUTES)
def test_statistics_copied_in_get_their_precision(device, route):
    (source, x), layer = huge_layer(device), PolynomialExpansion(1, 2, device)
    call = ROUTES[route](layer, x)
    call(x)
    layer.means.copy_(source.means), layer.stds.copy_(source.stds)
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


def test_statistics_are_read_only_once_after_a_write(device, reads):
    layer, x = PolynomialExpansion(2, 2).to(device), torch.rand(5, 2, device=device)

    def count_reads():
        reads.reset_mock()
        for _ in range(2):
            layer.to(x.device)(x.requires_grad_()).sum().backward()
        assert not scalings.scaling_of(layer.means, layer.stds).needs_float64
        return reads.call_count

    assert count_reads() == 0
    layer.update_standardization(x)
    assert count_reads() == 0
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert count_reads() == 0
    layer.means.mul_(2)
    assert count_reads() == 2  # the means and the stds


def test_unread_statistics_get_float64_during_a_capture(device, reads, monkeypatch):
    layer, x = huge_layer(device)
    layer = copy.deepcopy(layer)
    reads.reset_mock()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert_close(layer(x).cpu(), STANDARDIZED, "f")
    assert not reads.called


def test_a_reading_ends_with_its_tensors(device):
    layer = PolynomialExpansion(1, 2, device)
    addresses = layer.means.data_ptr(), layer.stds.data_ptr()
    assert addresses in scalings._readings
    del layer
    gc.collect()
    assert addresses not in scalings._readings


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
    points, owed = sample((19, 3)), sample((19, outputs), seed=1)
    x, g = (torch.from_numpy(each).to(device) for each in (points, owed))
    layer.update_standardization(x)
    out = layer(x.requires_grad_())
    out.backward(g)
    (means, stds), weight = oracle.statistics(points, degree=2), layer.weight.detach().cpu().numpy()
    terms = (oracle.expand(points, degree=2) - means) / stds
    assert_close(out.detach().cpu(), terms @ weight.T)
    assert_close(x.grad.cpu(), oracle.vjp(points, owed @ weight / stds, degree=2))
    assert_close(layer.weight.grad.cpu(), owed.T @ terms)
