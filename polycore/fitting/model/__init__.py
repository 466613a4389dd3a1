"""A fitted polynomial, its values and its equation."""

# Pickles of formats 1 and 2 name the class by this path.
from polycore.fitting.model.fitted import Model

__all__ = ["Model"]
