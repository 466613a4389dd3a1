"""Every interface behind one face, NumPy in and out, so that one contract suite serves them all.

A run names its interfaces with `--interfaces`; a missing framework then fails instead of skipping.
"""

import contextlib
import functools
import importlib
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
    mode = contextlib.nullcontext

    def call(self, method, *arrays, **keywords):
        with self.mode():
            import cupy

            sent = [cupy.asarray(each) if isinstance(each, np.ndarray) else each for each in arrays]
            result = super().call(method, *sent, **keywords)
        if method != "update":
            assert isinstance(result, cupy.ndarray)
            return result.get()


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

    mode = contextlib.nullcontext

    def expand(self, x):
        with self.mode():
            return self.layer(self.send(x)).cpu().numpy()

    def jvp(self, x, v):
        ad = self.torch.autograd.forward_ad  # `torch.func` would leave so few rows lowered
        with self.mode(), ad.dual_level():
            out = self.layer(ad.make_dual(self.send(x), self.send(v)))
            return ad.unpack_dual(out).tangent.cpu().numpy()

    def vjp(self, x, g):
        x = self.send(x).requires_grad_()
        with self.mode():
            return self.torch.autograd.grad(self.layer(x), x, self.send(g))[0].cpu().numpy()

    def update(self, x, reset=False):
        self.layer.update_standardization(self.send(x), reset=reset)

    def statistics(self):
        return self.layer.means.cpu().numpy().copy(), self.layer.stds.cpu().numpy().copy()


class TorchLowered(Torch):
    def __init__(self, d, **options):
        super().__init__(d, lowered=True, **options)


class TorchCuda(Torch):
    device, takes_gpu_tensors = "cuda", True


class Sklearn:
    def __init__(self, d, degree=None, include_bias=False, family="power", domain=None, **options):
        from polycore.adapters.sklearn import PolynomialFeatures

        # Left without a domain, a family would learn one.
        domain = (-1, 1) if domain is None and family != "power" else domain
        options |= {"include_bias": include_bias, "family": family, "domain": domain}
        self.expand = PolynomialFeatures(degree, **options).fit(np.ones((1, d))).transform


class Keras:
    """On whichever backend KERAS_BACKEND names."""

    takes_any_rank = narrows_input = True

    def __init__(self, d, degree=None, **options):
        import keras

        from polycore.adapters.keras import PolynomialExpansion

        self.keras, self.backend = keras, keras.backend.backend()
        self.layer = PolynomialExpansion(degree, **options)
        self.half_layer = PolynomialExpansion(degree, dtype="float16", **options)
        self.layer.build((None, d))

    def call(self, x):
        return self.layer(x)

    def to_numpy(self, tensor):
        return np.asarray(tensor.detach() if self.backend == "torch" else tensor)

    def expand(self, x):
        if x.dtype == np.float16:
            return self.to_numpy(self.half_layer(x))
        if x.dtype.kind == "c":
            return self.call(x)
        # Keras would round float64 arrays on torch, and the layer would round 64-bit integers.
        dtype = "float64" if x.dtype == np.int64 else x.dtype.name
        return self.to_numpy(self.call(self.keras.ops.convert_to_tensor(x.astype(dtype), dtype)))

    def jvp(self, x, v):
        x, v = (self.keras.ops.convert_to_tensor(each, x.dtype.name) for each in (x, v))
        framework = importlib.import_module(self.backend)
        if self.backend == "tensorflow":
            with framework.autodiff.ForwardAccumulator(x, v) as accumulator:
                return accumulator.jvp(self.call(x)).numpy()
        jvp = framework.jvp if self.backend == "jax" else framework.func.jvp
        return self.to_numpy(jvp(self.call, (x,), (v,))[1])

    def vjp(self, x, g):
        x, g = (self.keras.ops.convert_to_tensor(each, x.dtype.name) for each in (x, g))
        framework = importlib.import_module(self.backend)
        if self.backend == "jax":
            return self.to_numpy(framework.vjp(self.call, x)[1](g)[0])
        if self.backend == "torch":
            return self.to_numpy(framework.autograd.grad(self.call(x.requires_grad_()), x, g)[0])
        with framework.GradientTape() as tape:
            tape.watch(x)
            out = self.call(x)
        return tape.gradient(out, x, g).numpy()

    def update(self, x, reset=False):
        self.layer.adapt(x, reset=reset)

    def statistics(self):
        return tuple(
            self.to_numpy(each.value).copy() for each in (self.layer.means, self.layer.stds)
        )


class KerasGraph(Keras):
    def call(self, x):
        import tensorflow as tf

        signature = [tf.TensorSpec([None] * (x.ndim - 1) + [x.shape[-1]], x.dtype)]
        return tf.function(self.layer, input_signature=signature, autograph=False)(x)


class Dask:
    """The adapter has no derivatives."""

    takes_any_rank = True

    def __init__(self, d, **options):
        import dask.array

        from polycore.adapters import dask as adapter

        self.adapter, self.send = adapter, functools.partial(dask.array.from_array, chunks=2)
        self.basis = polycore.Basis(d, **options)
        self.standardizer = polycore.Standardizer(self.basis)

    def expand(self, x):
        return self.adapter.expand(self.send(x), self.standardizer).compute()

    def update(self, x, reset=False):
        batch = self.adapter.standardizer(self.send(x), self.basis)
        self.standardizer = batch if reset else self.standardizer.merge(batch)

    def statistics(self):
        return self.standardizer.means, self.standardizer.stds


class Jax(Numpy):
    """With x64. Work of this size takes the lowered form."""

    mode = contextlib.nullcontext

    def call(self, method, *arrays, **keywords):
        import jax

        from polycore.adapters.jax import expand

        def terms(x):
            return expand(x, self.standardizer)

        functions = {
            "expand": terms,
            "jvp": lambda x, v: jax.jvp(terms, (x,), (v,))[1],
            "vjp": lambda x, g: jax.vjp(terms, x)[1](g)[0],
        }
        if method not in functions:
            return super().call(method, *arrays, **keywords)
        with jax.enable_x64(True), self.mode():
            return np.asarray(jax.jit(functions[method])(*arrays))


class JaxKernels(Jax):
    @staticmethod
    def mode():
        return mock.patch("polycore.derivatives.SMALLEST_KERNEL_JOB", 1)


INTERFACES = {
    "numpy": Numpy,
    "torch": Torch,
    "torch-lowered": TorchLowered,
    "sklearn": Sklearn,
    "keras": Keras,
    "keras-graph": KerasGraph,
    "dask": Dask,
    "jax": Jax,
    "jax-kernels": JaxKernels,
    "cupy": Cupy,
    "torch-cuda": TorchCuda,
}
NEED_A_GPU = {"cupy", "torch-cuda"}
