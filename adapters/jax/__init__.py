"""JAX: `expand` and `evaluate`, for every transformation, and `BasisArrays`, for checkpoints."""

from polycore.extras import requires

with requires("jax"):
    from polycore.adapters.jax.basis_arrays import BasisArrays
    from polycore.adapters.jax.functions import evaluate, expand

__all__ = ["BasisArrays", "evaluate", "expand"]
