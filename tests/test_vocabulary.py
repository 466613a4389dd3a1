"""The manual's table of names is true: each word works wherever the table has it."""

import importlib
import re

import numpy as np
import pytest

import polycore
from tests import oracle
from tests.processes import ROOT
from tests.strategies import sample

ROW = re.compile(r"\| (?:`(\w+)` )?\| `(\w+)` \| ([^|]+) \|( yes)? \|( yes)? \|\n")
ROWS = ROW.findall((ROOT / "docs" / "interfaces.md").read_text(encoding="utf-8"))
X = np.int32([[1, 2], [3, 0], [2, 4]])
OPTIONS = {
    "degree": (1, 4),
    "include_bias": True,
    "interaction_only": False,
    "max_interaction": 2,
    "q_norm": 0.6,
    "terms": None,
    "family": polycore.Jacobi(1, 2),
    "domain": (0, 4),
}
BASIS = polycore.Basis(2, **OPTIONS)


def rows_with(is_wanted):
    chosen = [(adapter, name) for adapter, name, *words in ROWS if is_wanted(*words)]
    return pytest.mark.parametrize(("adapter", "name"), chosen)


def terms_by(adapter, name, basis=None, **words):
    """The terms of X from a basis, or else from the options."""
    module = importlib.import_module(f"polycore.adapters.{adapter}" if adapter else "polycore")
    named = getattr(module, name)
    if adapter == "torch":
        return terms_by_torch(named, basis, **words).detach().numpy()
    if name == "expand":
        return np.asarray(named(X, basis, **words) if basis else named(X, **OPTIONS, **words))
    layer = named.from_basis(basis, **words) if basis else named(**OPTIONS, **words)
    return layer.fit_transform(X) if adapter == "sklearn" else np.asarray(layer(X))


def terms_by_torch(named, basis, **words):
    import torch

    x = torch.from_numpy(X)
    if named.__name__ == "expand":
        if "dtype" in words:
            words["dtype"] = getattr(torch, words["dtype"])
        return named(x, basis, **words)
    words |= {
        "PolynomialLinear": {"out_features": BASIS.n_terms, "bias": False},
        "PolynomialNetwork": {"subnetwork": torch.nn.Identity()},
    }.get(named.__name__, {})
    words["dtype"] = getattr(torch, words.get("dtype", "float32"))
    layer = named.from_basis(basis, **words) if basis else named(2, **OPTIONS, **words)
    for weight in layer.parameters():
        torch.nn.init.eye_(weight)
    return layer(x)


def test_the_table_was_read():
    assert len(ROWS) == 10


@rows_with(lambda source, *_: "options" in source)
def test_options(adapter, name):
    oracle.assert_close(terms_by(adapter, name), oracle.expand(X, **OPTIONS), "f")


@rows_with(lambda source, *_: "basis" in source)
def test_a_basis_or_a_standardizer(adapter, name):
    rows, terms = 2 + sample((30, 2)), oracle.expand(X, **OPTIONS)
    oracle.assert_close(terms_by(adapter, name, BASIS), terms, "f")
    means, stds = oracle.statistics(rows, **OPTIONS)
    standardizer = polycore.Standardizer(BASIS).update(rows)
    oracle.assert_close(terms_by(adapter, name, standardizer), (terms - means) / stds, "f")


@rows_with(lambda _, dtype, __: dtype)
def test_dtype(adapter, name):
    assert terms_by(adapter, name, BASIS, dtype="float16").dtype == np.float16


@rows_with(lambda _, __, lowered: lowered)
def test_lowered(adapter, name, monkeypatch):
    monkeypatch.setattr("polycore.derivatives.SMALLEST_KERNEL_JOB", 0)
    monkeypatch.setattr("polycore.operations._checked", None)  # which every kernel's call passes
    terms = terms_by(adapter, name, BASIS, lowered=True)
    oracle.assert_close(terms, oracle.expand(X, **OPTIONS), "f")


def test_a_standardizer_answers_what_a_basis_does():
    standardizer = polycore.Standardizer(BASIS)
    for name in ("n_features", "n_terms", "family", "domain"):
        assert getattr(standardizer, name) == getattr(BASIS, name)
    assert standardizer.names(["a", "b"]) == BASIS.names(["a", "b"])
    assert standardizer.powers.tolist() == BASIS.powers.tolist()
