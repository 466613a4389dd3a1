"""Poisson's equation on a five-petalled domain, by one least-squares solve."""

import matplotlib.pyplot as plt
import numpy as np

import polycore


def solution(p: np.ndarray) -> np.ndarray:
    """It sets the boundary values, and shows the error."""
    return np.sin(4 * p[..., 0]) * np.exp(p[..., 1]) + np.cos(3 * p[..., 0] * p[..., 1])


def source(p: np.ndarray) -> np.ndarray:
    x, y = p[..., 0], p[..., 1]
    return -15 * np.sin(4 * x) * np.exp(y) - 9 * (x**2 + y**2) * np.cos(3 * x * y)


def points(shares: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """A share of 1 is on the boundary."""
    radii = shares * (0.8 + 0.2 * np.cos(5 * angles))
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=-1)


random = np.random.default_rng(0)
inside = points(np.sqrt(random.random(2000)), random.uniform(0, 2 * np.pi, 2000))
boundary = points(np.ones(400), np.linspace(0, 2 * np.pi, 400, endpoint=False))

basis = polycore.Basis(2, 20, include_bias=True, family="chebyshev")
weight = 100  # the Laplacian's rows are that much larger than the boundary's
matrix = np.vstack([basis.laplacian(inside), weight * basis.expand(boundary)])
coef = np.linalg.lstsq(matrix, np.concatenate([source(inside), weight * solution(boundary)]))[0]

grid = points(*np.meshgrid(np.linspace(0, 1, 60), np.linspace(0, 2 * np.pi, 300)))
found = basis.evaluate(grid, coef)
error = found - solution(grid)
print(f"{basis.n_terms} terms; largest error: {abs(error).max():.1e}")

figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for panel, title, field in zip(panels, ["solution", "error"], [found, error], strict=True):
    figure.colorbar(panel.contourf(grid[..., 0], grid[..., 1], field, 20, cmap="coolwarm"))
    panel.set(title=title, aspect="equal")
figure.savefig("poisson.png", dpi=90)
