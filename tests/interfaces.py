"""Every interface behind one face, NumPy in and out, so that one contract suite serves them all.

A run names its interfaces with `--interfaces`; a missing framework then fails instead of skipping.
"""

import contextlib
import functools
from unittest import mock

import numpy as np

import polycore


class Numpy:
    """Subclasses override how arrays travel, or the methods themselves."""

    takes_any_rank = True

    def __init__(self, d, **options):
        self.basis = polycore.Basis(d, **options)
        self.standardizer = polycore.Standardizer(self.basis)

    def call(self, method, *arrays, **keywords):
        return getattr(self.standardizer, method)(*arrays, **keywords)

    def expand(self, x):
        return self.call("expand", x)

    def jvp(self, x, v):
        return self.call("jvp", x, v)

    def vjp(self, x, g):
        return self.call("vjp", x, g)

    def update(self, x, reset=False):
        self.call("update", x, reset=reset)

    def statistics(self):
        return self.standardizer.means, self.standardizer.stds


class Cupy(Numpy):
    runs_cuda_kernels = True

    def call(self, method, *arrays, **keywords):
        import cupy

        sent = [cupy.asarray(array) for array in arrays]
        result = super().call(method, *sent, **keywords)
        if method != "update":
            assert isinstance(result, cupy.ndarray)
            return result.get()


@functools.cache
def simulated_space(threads, shared_bytes):
    from tests.simulator import SimulatedSpace

    return SimulatedSpace(threads, shared_bytes)


class Simulator(Numpy):
    runs_cuda_kernels = True
    gpu = (3, 8192)

    def call(self, method, *arrays, **keywords):
        with mock.patch("polycore.basis.space_of", lambda x: simulated_space(*self.gpu)):
            return super().call(method, *arrays, **keywords)


class SimulatorWide(Simulator):
    """With no room in shared memory for even one row."""

    gpu = (5, 16)


class Torch:
    takes_any_rank = True
    device = "cpu"

    def __init__(self, d, degree=None, **options):
        import torch

        from polycore.adapters.torch import PolynomialExpansion

        self.torch = torch
        self.layer = PolynomialExpansion(d, degree, self.device, dtype=torch.float64, **options)

    def send(self, array):
        return self.torch.from_numpy(array).to(self.device)

    def mode(self):
        return contextlib.nullcontext()

    def expand(self, x):
        with self.mode():
            return self.layer(self.send(x)).cpu().numpy()

    def jvp(self, x, v):
        return self.torch.func.jvp(self.layer, (self.send(x),), (self.send(v),))[1].cpu().numpy()

    def vjp(self, x, g):
        x = self.send(x).requires_grad_()
        with self.mode():
            return self.torch.autograd.grad(self.layer(x), x, self.send(g))[0].cpu().numpy()

    def update(self, x, reset=False):
        self.layer.update_standardization(self.send(x), reset=reset)

    def statistics(self):
        return self.layer.means.cpu().numpy().copy(), self.layer.stds.cpu().numpy().copy()


class TorchLowered(Torch):
    def mode(self):
        return self.torch.autograd.forward_ad.dual_level()


class TorchCuda(Torch):
    device = "cuda"


class Sklearn:
    def __init__(self, d, degree=None, include_bias=False, family="power", domain=None, **options):
        from polycore.adapters.sklearn import PolynomialFeatures

        # Left without a domain, a family would learn one.
        domain = (-1, 1) if domain is None and family != "power" else domain
        options |= {"include_bias": include_bias, "family": family, "domain": domain}
        self.expand = PolynomialFeatures(degree, **options).fit(np.ones((1, d))).transform


INTERFACES = {
    "numpy": Numpy,
    "torch": Torch,
    "torch-lowered": TorchLowered,
    "sklearn": Sklearn,
    "cupy": Cupy,
    "torch-cuda": TorchCuda,
    "simulator": Simulator,
    "simulator-wide": SimulatorWide,
}
NEED_A_GPU = {"cupy", "torch-cuda"}
