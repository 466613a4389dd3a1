"""Least squares on streamed rows. `solver` describes the method, and leads through the rest."""
