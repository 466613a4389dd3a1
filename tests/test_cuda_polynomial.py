"""`Polynomial` on CuPy arrays, on a GPU or on the emulator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from polycore import Basis, Polynomial, Standardizer
from tests import oracle
from tests.strategies import sample


@pytest.mark.needs("runs_cuda_kernels", "call")  # only the CuPy interfaces have both
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_values_and_derivatives(interface, outputs):
    options, x = {"degree": 3, "family": "legendre", "domain": (-2, 3)}, sample((9, 2))
    coef, (means, stds) = sample((9, *outputs), seed=1), oracle.statistics(x, **options)
    p = Polynomial(Standardizer(Basis(2, **options)).update(x), coef, 0.5)
    with interface.mode():
        import cupy

        points = cupy.asarray(x)
        found = [each.get() for each in (*p.derivatives(points, 2), p.laplacian(points))]
    terms = [
        (oracle.expand(x, **options) - means),
        *(f(x, **options) for f in (oracle.jacobian, oracle.hessian, oracle.laplacian)),
    ]
    for actual, each, constant in zip(found, terms, (0.5, 0, 0, 0), strict=True):
        wanted = np.tensordot(each, coef.T / stds, (1, -1))
        assert_allclose(
            actual, constant + (np.moveaxis(wanted, -1, 1) if outputs else wanted), atol=1e-11
        )
