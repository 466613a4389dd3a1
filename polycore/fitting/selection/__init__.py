"""Fits that choose their own terms: `surrogate` to predict well, `equations` to be exact."""
