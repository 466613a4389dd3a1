"""A Keras layer, for the TensorFlow, torch and JAX backends."""

from polycore.extras import requires

with requires("keras"):
    from polycore.adapters.keras.layer import PolynomialExpansion

__all__ = ["PolynomialExpansion"]
