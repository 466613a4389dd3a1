"""TensorFlow: `expand`, a differentiable function on polycore's kernels."""

from polycore.extras import requires

with requires("keras"):
    from polycore.adapters.tensorflow.function import expand

__all__ = ["expand"]
