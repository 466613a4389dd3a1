"""Least squares on streamed rows."""
