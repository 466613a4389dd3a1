"""Launches each CUDA kernel in each form, on ragged shapes, for `make sanitize`."""

import cupy
import torch

from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear
from polycore.kernels.cuda import launch

launch.SPECIALIZED_WORK = 10**6

# General, specialized, several panels, and too wide for shared memory.
for n, d, degree in [(1101, 4, 3), (4303, 10, 3), (7, 60, 2), (3, 15_000, 1)]:
    x = torch.rand(n, d, device="cuda", requires_grad=True)
    for layer in (
        PolynomialLinear(d, 3, degree, device="cuda"),
        PolynomialExpansion(d, degree, "cuda"),
    ):
        layer.update_standardization(x)
        out = layer(x)
        out.backward(torch.ones_like(out))
    layer(x.detach().bfloat16())
    points = cupy.asarray(x.detach())
    layer.basis.jvp(points, points)
torch.cuda.synchronize()
