"""Dask arrays and DataFrames. Tasks send each other small mergeable states, never features."""

from polycore.extras import requires

with requires("dask"):
    from polycore.adapters.dask.terms import expand, standardizer  # noqa: I001  (it imports Dask)
    from polycore.adapters.dask.fitting import fit

__all__ = ["expand", "fit", "standardizer"]
