"""Polynomial least squares over streamed rows.

`passes` and `products` read the data, and `frame` picks a stable basis. `solver` leads through
`dependence` (with `rounding` and the two `relations`), `factor`, `refinement` and `exact`. `model`
holds the result, which `evaluation` computes and `rewriting` and `equations` put in the user's
units. Its `evidence`, with the `directions`, gives `uncertainty`, a `report` and `leave_one_out`.
`sobol` divides its variance among the inputs, with `distributions` and `quadrature`.
"""
