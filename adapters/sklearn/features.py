"""`PolynomialFeatures`: scikit-learn's, by changing the import."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from polycore import overflow
from polycore.adapters.sklearn import inputs
from polycore.arrays import resolution
from polycore.arrays.numpy_input import floats
from polycore.arrays.refusals import Origin
from polycore.arrays.tables import Table
from polycore.basis import Basis
from polycore.kernels.cpu import csr as sparse
from polycore.ranges import domain_of
from polycore.terms.families import Family
from polycore.terms.options import MAX_TERMS

Sparse: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix


class PolynomialFeatures(TransformerMixin, BaseEstimator):
    """Polynomial and interaction features: (n, d) -> (n, P), dense or sparse.

    NaN in dense input reaches only the terms that hold it.

    Args:
        degree: the highest degree, or an inclusive `(lowest, highest)` pair.
        interaction_only: no input appears twice in a term.
        include_bias: start with a column of ones.
        order: the memory order of a dense result, "C" or "F".
        max_interaction: at most this many distinct inputs in a term.
        q_norm: in (0, 1]. It keeps the terms with `sum(exponent**q) <= degree**q`.
        terms: in place of `degree`, the terms wanted, each a tuple of column numbers or names.
        family: "power", "legendre", "chebyshev", "hermite", `polycore.Jacobi(alpha, beta)` or
            `polycore.Laguerre(alpha)`.
        domain: `(low, high)`, mapped to [-1, 1] first. If None, an orthogonal family learns it in
            `fit`, as `polycore.domain_of` does.

    Attributes:
        basis_: the `polycore.Basis`, with any learned domain.
        powers_: (P, d) exponents.
        n_output_features_: P.

    >>> PolynomialFeatures(2).fit_transform([[2, 3]])
    array([[1., 2., 3., 4., 6., 9.]])
    """

    q_norm: float | None = None  # for pickles that lack it

    def __init__(
        self,
        degree: int | Sequence[int] = 2,
        *,
        interaction_only: bool = False,
        include_bias: bool = True,
        order: str = "C",
        max_interaction: int | None = None,
        q_norm: float | None = None,
        terms: Iterable[Iterable[int | str]] | None = None,
        family: Family = "power",
        domain: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        self.degree = degree
        self.interaction_only = interaction_only
        self.include_bias = include_bias
        self.order = order
        self.max_interaction = max_interaction
        self.q_norm = q_norm
        self.terms = terms
        self.family = family
        self.domain = domain

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Records the columns of X, (n, d), and learns a domain if the family needs one."""
        with inputs.unchanged_on_failure(self):
            if self.order not in ("C", "F"):
                raise ValueError(f"order must be 'C' or 'F', got {self.order!r}")
            x = inputs.read_matrix(Origin("X", X), self._keeps_zeros, least_rows=1)
            inputs.record_columns(self, x)
            basis = inputs.basis_of(
                self, include_bias=self.include_bias, family=self.family, domain=self.domain
            )
            sparse.check_indexable(basis.options)
            if scipy.sparse.issparse(x.values):
                sparse.check_stays_sparse(basis.options)
            elif self.family != "power" and self.domain is None:
                resolution.check(resolution.spans_of(x))
                basis = basis.with_domain(domain_of(x.values, basis.family))
            self.basis_, self.n_output_features_ = basis, basis.n_terms
        return self

    @property
    def _keeps_zeros(self) -> bool:
        return self.family == "power" and self.domain is None

    def transform(self, X: ArrayLike) -> np.ndarray | Sparse:
        """(n, d) -> (n, P). CSR and CSC input keep their format; other sparse input gives CSR."""
        values = inputs.new_rows(self, X)
        if not isinstance(values, np.ndarray):
            return self._transform_sparse(values, Origin("X", X))
        return overflow.expand(self.basis_, values, self.order, X)

    def _transform_sparse(self, X: Sparse, origin: Origin) -> Sparse:
        sparse.check_stays_sparse(self.basis_.options)
        csr = X.tocsr()
        if not sparse.is_tidy(sparse.Csr(csr.data, csr.indices, csr.indptr)):
            # A copy, with fresh flags: tidying must not reach the caller's matrix.
            csr = scipy.sparse.csr_array((csr.data, csr.indices, csr.indptr), X.shape, copy=True)
            csr.sum_duplicates()
            csr.eliminate_zeros()
        values = floats("X", csr.data)  # SciPy has no half precision
        if not np.isfinite(values).all():  # times an absent zero, it would give NaN
            inputs.check_finite(Table(csr, {}, origin))
        given = sparse.Csr(values, csr.indices, csr.indptr)
        wants_array = get_config().get("sparse_interface") == "sparray"
        container = scipy.sparse.csr_array if wants_array else scipy.sparse.csr_matrix
        # Set directly, because the constructor would scan the indices and narrow them.
        out = container((X.shape[0], self.n_output_features_), dtype=given.values.dtype)
        out.data, out.indices, out.indptr = terms = sparse.expand(self.basis_.options, given)
        overflow.check_sparse(self.basis_.options, given, terms, origin)
        if self.basis_.options.terms is not None:
            out.sort_indices()
        # CSC needs an entry for every column, however empty.
        return out.tocsc() if X.format == "csc" and out.shape[1] <= MAX_TERMS else out

    @property
    def powers_(self) -> np.ndarray:
        check_is_fitted(self)
        return self.basis_.powers

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """The names of the P terms."""
        check_is_fitted(self)
        return term_names(self, self.basis_, input_features)

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """For skl2onnx, which is imported only once it asks."""
        from polycore.adapters.sklearn.onnx_export import shape_terms

        return shape_terms

    def onnx_converter(self) -> Callable[..., None]:
        """For skl2onnx."""
        from polycore.adapters.sklearn.onnx_export import convert_terms

        return convert_terms

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._keeps_zeros
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def term_names(
    estimator: BaseEstimator, basis: Basis, input_features: Sequence[str] | None
) -> np.ndarray:
    """The names of the terms, from the names of the columns that `estimator` saw."""
    if input_features is None and not hasattr(estimator, "feature_names_in_"):
        return _default_names(basis).copy()
    checked = OneToOneFeatureMixin.get_feature_names_out(estimator, input_features)
    return _names(basis, tuple(checked)).copy()


@lru_cache(maxsize=8)
def _names(basis: Basis, input_names: tuple[str, ...]) -> np.ndarray:
    """Kept, because `set_output` asks on every call."""
    return np.array(basis.names(input_names), object)


@lru_cache(maxsize=8)
def _default_names(basis: Basis) -> np.ndarray:
    """Only the columns that listed terms use get a name: sparse input may have millions."""
    if basis.options.terms is None:
        return np.array(basis.names(), object)
    used = sorted({column for term in basis.options.terms for column in term} | {0})
    places = {column: place for place, column in enumerate(used)}
    terms = [[places[column] for column in term] for term in basis.options.terms]
    options = basis.options
    narrow = Basis(len(used), terms=terms, include_bias=options.include_bias, family=options.family)
    return np.array(narrow.names(f"x{column}" for column in used), object)
