"""Launches each CUDA kernel in each form, on ragged shapes, for a sanitizer to watch."""

import torch

from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear
from tests.devices import DEVICE, using_the_gpu

# General, specialized, several panels, prepared statistics, and too wide for shared memory.
SHAPES = [(1101, 4, 3), (4303, 10, 3), (7, 60, 2), (5, 95, 2), (3, 15_000, 1)]


def step(layer, x, is_nested):
    """A nested step differentiates twice, so that every sweep runs along a direction."""
    loss = layer(x).square().sum()
    if is_nested:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()


def main():
    from polycore.kernels.cuda import jobs

    jobs.LARGE_JOB = 10**6  # since the sanitizers are slow
    for is_nested in (False, True):
        for n, d, degree in SHAPES:
            x = torch.rand(n, d, device=DEVICE, requires_grad=True)
            for layer in (
                PolynomialLinear(d, 3, degree, device=DEVICE, family="legendre", domain=(0, 1)),
                PolynomialExpansion(d, degree, DEVICE),
            ):
                layer.update_standardization(x)
                step(layer, x, is_nested)
                layer.means[-1] = 1e3  # which takes float64
                step(layer, x, is_nested)
            layer(x.detach().bfloat16()).cpu()
            print(f"ran {n, d, degree}{', nested' * is_nested}", flush=True)


if __name__ == "__main__":
    with using_the_gpu():
        main()
