"""What is timed on the CPU, and the targets."""

from functools import partial
from typing import Any

from benchmarks import contests
from benchmarks.tables import Work
from benchmarks.timing import Case


def large(inputs: int, degree: int, dtype: str = "float32", **options: Any) -> Case:
    """A case with about 55 MB of output."""
    case = Case(1, inputs, degree, dtype, extra=tuple(options.items()))
    return case._replace(rows=55_000_000 // (int(dtype[-2:]) // 8) // len(case.terms))


USUAL = [large(4, 3), large(10, 3), large(32, 2), large(16, 4)]
UNUSUAL = [
    large(1, 2),
    large(1, 25),
    large(3, 7, "float64"),
    large(7, 3, "float64"),
    large(512, 1),
    large(200, 2),
]
SMALL = [Case(1, 4, 3), Case(500, 4, 3)]
CHOSEN = tuple((j % 10, j * 3 % 10, j // 10) for j in range(10)) + tuple((j, j) for j in range(10))
VARIED = [
    large(10, 3, family="legendre", domain=(0, 1)),
    large(2, 12, family="hermite"),
    large(10, 3, terms=CHOSEN),
    large(20, 5, max_interaction=1),
]
NETWORKS = [Case(16, 4, 3), Case(1000, 4, 3), Case(1000, 10, 2)]
FITS = [
    Case(200_000, 10, 3, "float64"),
    Case(500_000, 5, 3, "float64"),
    Case(2_000_000, 2, 3, "float64"),
]
BATCHES = [Case(32, 4, 3), Case(256, 10, 2)]


def _doubles(*shapes: tuple[int, int, int]) -> list[Case]:
    return [Case(*shape, "float64") for shape in shapes]


SUITES = {
    "numpy": (
        "NumPy",
        [
            Work("`Basis.expand`, large", contests.numpy_expand, USUAL + UNUSUAL, 2, 1.15),
            Work("`Basis.expand`, small", contests.numpy_expand, SMALL, 3),
            Work("`Basis.jvp`", contests.numpy_jvp, USUAL + UNUSUAL[1:4], 4),
            Work("`Basis.vjp`", contests.numpy_vjp, USUAL + UNUSUAL[1:4], 4),
            Work("`Standardizer.update`", contests.numpy_update, USUAL + UNUSUAL, 4),
            Work("`Basis.evaluate`, one output", contests.numpy_evaluate, USUAL + UNUSUAL[1:4], 8),
            Work(
                "Families and chosen terms, forward", contests.beside_plain_powers, VARIED, 1 / 1.5
            ),
            Work(
                "Families and chosen terms, backward",
                partial(contests.beside_plain_powers, is_backward=True),
                VARIED,
                1 / 1.5,
            ),
            Work(
                "Legendre, one input",
                contests.numpy_legendre,
                [
                    large(1, degree, "float64", family="legendre", include_bias=True)
                    for degree in (5, 25)
                ],
                5,
            ),
        ],
    ),
    "torch": (
        "PyTorch on the CPU",
        [
            Work("Forward and backward, large", contests.torch_step, USUAL + UNUSUAL[1:4], 6),
            Work(
                "The same, standardized",
                partial(contests.torch_step, is_standardized=True),
                USUAL,
                6,
            ),
            Work("Forward and backward, small", contests.torch_step, SMALL[1:], 3),
            Work(
                "`vmap(jacrev)` of a network",
                partial(contests.torch_transform, transform="jacrev"),
                NETWORKS,
                1,
            ),
            Work(
                "`vmap(hessian)` of a network",
                partial(contests.torch_transform, transform="hessian"),
                NETWORKS,
                1,
            ),
            *(
                Work(
                    f"`PolynomialLinear`, forward and backward, {k} wide",
                    partial(contests.torch_linear, outputs=k),
                    USUAL[:3],
                    ratio,
                )
                for k, ratio in ((1, 2), (8, 2), (256, 1 / 1.1))
            ),
        ],
    ),
    "keras": (
        "Keras on TensorFlow",
        [
            Work("Forward, large", contests.keras_call, USUAL, 3),
            Work(
                "Forward and gradient, large",
                partial(contests.keras_call, with_gradient=True),
                USUAL,
                6,
            ),
            Work(
                "Forward and gradient, small",
                partial(contests.keras_call, with_gradient=True, xla=(False,)),
                BATCHES,
                1 / 1.1,
            ),
            Work(
                "Forward and gradient under XLA",
                partial(contests.keras_call, with_gradient=True, xla=(True,)),
                BATCHES + USUAL[:2],
                1 / 1.1,
            ),
            Work("`model.fit`, 200 batches", contests.keras_fit, BATCHES, 1 / 1.1),
        ],
    ),
    "sklearn": (
        "scikit-learn",
        [
            Work("`transform`, order C", contests.sklearn_transform, USUAL + UNUSUAL[:4], 5),
            Work(
                "`transform`, order F",
                partial(contests.sklearn_transform, order="F"),
                USUAL + UNUSUAL[:4],
                2,
                1.15,
            ),
            Work(
                "`transform`, one row",
                contests.sklearn_transform,
                _doubles((1, 4, 3), (1, 30, 2)),
                5,
            ),
            Work(
                "`transform`, one row of a DataFrame",
                partial(contests.sklearn_transform, kind="frame"),
                _doubles((1, 4, 3), (1, 30, 2)),
                5,
            ),
            Work(
                "CSR, up to 10 non-zeros a row",
                partial(contests.sklearn_transform, kind="csr"),
                _doubles((100, 50, 2), (50_000, 1000, 2), (20_000, 100, 3), (100_000, 15, 3)),
                3,
            ),
            Work(
                "CSR, degree 4",
                partial(contests.sklearn_transform, kind="csr"),
                _doubles((2000, 12, 4)),
                50,
            ),
            Work("`fit`, beside LinearRegression", contests.sklearn_fit, FITS, 10),
            Work(
                "`fit`, beside Ridge", partial(contests.sklearn_fit, linear_model="Ridge"), FITS, 2
            ),
            Work(
                "`fit`, small",
                contests.sklearn_fit,
                _doubles((20, 1, 2), (50, 1, 25), (442, 10, 2), (100, 30, 2)),
                1,
            ),
            Work(
                "`fit`, nearly collinear inputs",
                partial(contests.sklearn_fit, is_skewed=True),
                _doubles((500, 3, 3), (100_000, 4, 3), (50_000, 10, 3)),
                1,
            ),
            Work(
                "`predict`, large",
                contests.sklearn_predict,
                [large(4, 3, "float64"), large(10, 3, "float64")],
                8,
            ),
            Work("`predict`, one row", contests.sklearn_predict, _doubles((1, 4, 3)), 10),
        ],
    ),
    "dask": (
        "Dask",
        [
            Work(
                "`expand`, then a mean",
                contests.dask_expand,
                _doubles((800_000, 10, 3), (4_000_000, 4, 3)),
                3,
            )
        ],
    ),
}
