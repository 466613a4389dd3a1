"""Differentiable polynomial feature expansion: (x1, x2) becomes (x1, x2, x1², x1·x2, x2²)."""

from polycore.basis import Basis, expand
from polycore.kernels.cpu.threads import thread_limit
from polycore.polynomial import Polynomial
from polycore.ranges import domain_of
from polycore.standardizer import Standardizer
from polycore.terms.families import Jacobi, Laguerre

__version__ = "0.4.0"
__all__ = [
    "Basis",
    "Jacobi",
    "Laguerre",
    "Polynomial",
    "Standardizer",
    "domain_of",
    "expand",
    "thread_limit",
]
