"""The candidates of a surrogate: a set that grows beside the terms chosen so far.

A term's parents have one exponent lower by one. Candidates are favoured if their parents are
significant, which is the heredity prior of Chipman (1996). Its weights were tuned on the test
functions that the benchmarks name.
"""

import copy
from typing import Self

import numpy as np

from polycore.fitting.surrogate import loops
from polycore.terms.blocks import q_norm_bound
from polycore.terms.options import Options

_MOST_INPUTS = 12  # in one term: more are never significant at the sample sizes that are searched
_FEW_INPUTS = 16  # up to so many, terms grow into inputs that no chosen term holds
# How much a term's parents and its factors count, in units of a squared t statistic.
_PARENTS_WORTH = _FACTORS_WORTH = 1.5
_DECAY = 0.6  # the belief in a factor that no chosen term holds falls so much with each exponent
_CONVINCING = 10  # the squared t statistic from which a term counts as one full use of its factors


class Pool:
    """Some terms of a basis that is never listed, as rows of factors. Term 0 is the constant."""

    def __init__(self, options: Options, top_exponents: np.ndarray) -> None:
        """`top_exponents`, (d,), further limits the exponent of each input."""
        self._top_exponents, self._d = top_exponents, options.n_features
        exponents = np.arange(top_exponents.max() + 1.0)
        q = options.q_norm or 1
        self._prices = exponents**q / max(q_norm_bound(options.highest, q), 1)
        self._codes = np.random.PCG64(0).random_raw(len(exponents) * self._d)
        self._codes[: self._d] = 0
        self._prior_uses = _DECAY ** exponents[:, None]
        self._limits = np.array([0, options.highest])
        width = options.most_inputs if options.terms else min(options.most_inputs, _MOST_INPUTS)
        self._terms = np.zeros((0, max(width, 1)), np.int32)
        self._is_open = np.full(self._d, self._d <= _FEW_INPUTS)
        self._keys, self._buckets = np.empty(0, np.uint64), np.empty(0, np.int32)
        self.add(np.zeros((1, 1), np.int32))

    @property
    def terms(self) -> np.ndarray:
        return self._terms[: self._limits[0]]

    def copy(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def add(self, products: np.ndarray) -> None:
        """Adds those rows of factors that are new and allowed. A negative factor divides."""
        if len(self.terms) + len(products) > len(self._terms):
            present, room = self.terms, 2 << (len(self.terms) + len(products)).bit_length()
            self._terms = np.empty((room, present.shape[1]), np.int32)
            self._keys, self._buckets = np.empty(room, np.uint64), np.full(4 * room, -1, np.int32)
            self._limits[0] = 0
            self.add(present)
        tables = self._keys, self._buckets, self._codes, self._top_exponents, self._prices
        loops.run(loops.insert, products, self._terms, *tables, self._limits)

    def grow(self, chosen: np.ndarray, n_new: int) -> None:
        """Adds the neighbours of the chosen terms, the last `n_new` of which have none yet."""
        terms = self._terms[chosen]
        old, new = terms[:-n_new], terms[-n_new:]
        if not self._is_open.all():
            opened = np.setdiff1d(new[new > 0] % self._d, np.flatnonzero(self._is_open))
            self._is_open[opened] = True
            self._add_steps(old, opened)
        self._add_steps(new, np.flatnonzero(self._is_open))

    def _add_steps(self, terms: np.ndarray, inputs: np.ndarray) -> None:
        """Adds the terms with an exponent of one of these inputs changed by 1, 2 or -1."""
        linear = inputs + self._d
        steps = np.concatenate([linear, linear + self._d, -linear])
        products = np.empty((len(terms), len(steps), terms.shape[1] + 1), np.int32)
        products[..., :-1], products[..., -1] = terms[:, None], steps
        self.add(products.reshape(-1, products.shape[2]))

    def penalties(self, chosen: np.ndarray, significances: np.ndarray) -> np.ndarray:
        """How unlikely each term is to matter, in units of a squared t statistic.

        A term is likely if its parents are significant, and if its factors are in common use.
        `significances` are the squared t statistics of the chosen terms.
        """
        terms, d = self.terms, self._d
        strengths = np.zeros(len(terms))
        strengths[chosen] = np.log1p(significances)
        strengths[0] = strengths[chosen[1:]].max(initial=1)
        belief = np.minimum(significances / _CONVINCING, 1)
        uses = np.bincount(
            terms[chosen].ravel(), belief.repeat(terms.shape[1]), len(self._codes)
        ).reshape(-1, d)
        uses[0] = belief.sum() - uses[1:].sum(axis=0)
        shares = uses + self._prior_uses
        support, cost = np.empty((2, len(terms)))
        tables = self._keys, self._buckets, self._codes, strengths, np.log(shares[0] / shares)
        loops.run(loops.weigh_neighbours, terms, *tables, support, cost)
        return _FACTORS_WORTH * cost - _PARENTS_WORTH * support
