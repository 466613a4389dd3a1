"""Polynomial least squares over streamed rows.

`passes` reads the data. `solve` fits given terms, and `surrogate` and `equations` choose their own.
`model` holds the result, `inference` gives its uncertainty, and `sobol` divides its variance among
the inputs.
"""
