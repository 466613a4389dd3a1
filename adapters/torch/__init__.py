"""PyTorch layers on polycore's kernels, with the names of the nnbma package."""

from polycore.extras import requires

with requires("torch"):
    from polycore.adapters.torch.functional import expand
    from polycore.adapters.torch.layers import PolynomialExpansion, PolynomialLinear
    from polycore.adapters.torch.networks import FullyConnected, PolynomialNetwork

__all__ = [
    "FullyConnected",
    "PolynomialExpansion",
    "PolynomialLinear",
    "PolynomialNetwork",
    "expand",
]
