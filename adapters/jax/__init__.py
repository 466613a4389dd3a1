"""JAX: `expand` and `evaluate`, for every transformation."""

from polycore.extras import requires

with requires("jax"):
    from polycore.adapters.jax.functions import evaluate, expand

__all__ = ["evaluate", "expand"]
