"""Polynomial least squares over streamed rows.

`passes` and `products` read the data, `frame` picks a stable basis, `solver` finds the coefficients
by one of the `routes`, and `model` holds the result; `exact` converts it to the user's units.
"""
