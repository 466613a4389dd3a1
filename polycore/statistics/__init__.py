"""The means and deviations that standardize the terms."""
