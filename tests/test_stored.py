"""Files that users stored with a release. They are never regenerated."""

import pickle

import jax
import keras
import numpy as np
import pandas as pd
import pytest
import torch

from polycore import Basis, Jacobi
from polycore.adapters.jax import BasisArrays
from polycore.adapters.jax import expand as jax_expand
from polycore.adapters.keras import PolynomialExpansion
from polycore.adapters.torch import PolynomialLinear
from polycore.fitting.model.fitted import Model
from polycore.formats import FORMAT
from tests import oracle, rational
from tests.oracle import assert_close
from tests.processes import ROOT, run_python

STORED = ROOT / "tests" / "stored"
X = np.array([[a, b] for a in (0.0, 1, 2, 4) for b in (1.0, 2, 5)])
OPTIONS = {"terms": [(0,), (0, 1, 1)], "family": "legendre", "domain": (0, 5)}
MEANS, STDS = oracle.statistics(X, **OPTIONS)
STANDARDIZED = (oracle.expand(X, **OPTIONS) - MEANS) / STDS


FRAME = pd.DataFrame(X, columns=["a", "b"])
NOISY = 1 + X[:, 0] * X[:, 1] + np.cos(np.arange(12) ** 2) / 4
PINNED = np.append(1e80, np.ones(11))  # weights that only decimals can fit

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def folder(request):
    return STORED / str(request.param)


def objects_in(folder):
    return pickle.loads((folder / "objects.pickle").read_bytes())


def test_pickles(folder):
    stored = objects_in(folder)
    assert stored["basis"] == Basis(2, **OPTIONS)
    assert_close(stored["standardizer"].update(X).expand(X), STANDARDIZED)
    assert stored["standardizer"].count == 24
    learned = {"degree": 2, "include_bias": True, "family": "chebyshev", "domain": ([0, 1], [4, 5])}
    assert_close(stored["features"].transform(FRAME), oracle.expand(X, **learned))
    assert stored["regressor"].equation() == "y = 1 + 2 a + 3 a b + b^2"
    assert_close(stored["regressor"].predict(FRAME[:2]), [2, 5])
    assert_close(stored["regressor"].gradient(FRAME[:1]), [[5, 2]])
    assert_close(stored["regressor"].hessian(FRAME[:1]), [[[0, 3], [3, 2]]])
    assert_close(stored["regressor"].sobol_indices().mean, 1 + 4 + 18 + 31 / 3)


def test_a_format_1_regressor_asks_for_a_refit_only_for_its_uncertainty():
    model = objects_in(STORED / "1")["regressor"]
    for each in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match=r"format 1.*Refit"):
            each.predict(FRAME, return_std=True)
        (section,) = each.summary().sections
        assert section.terms.rows[1] == ("a", pytest.approx(2), None, None, None)
        assert "Refit" in section.notes[0]
    assert model.fit(FRAME, NOISY).residual_std_ > 0


@pytest.mark.parametrize("version", "23")
@pytest.mark.parametrize(("name", "w"), [("searched", None), ("pinned", PINNED)])
def test_later_regressors_keep_their_uncertainty(name, w, version):
    model, terms = objects_in(STORED / version)[name], oracle.list_terms(2, 2, include_bias=True)
    coef, _ = rational.least_squares(X, NOISY, terms, w)
    assert_close(model.predict(FRAME), rational.predict(X, terms, coef))
    assert_close(model.covariance_, rational.inference(X, NOISY, terms, w)[0].astype(float))


@pytest.mark.parametrize("version", "23")
def test_later_regressors_keep_their_choices(version):
    stored = objects_in(STORED / version)
    assert stored["searched"].degree_ == np.argmin(stored["searched"].loo_errors_) + 1 == 2
    assert stored["sparse"].equation() == "y = 1 + 3 a b"


def test_what_format_3_added():
    stored = objects_in(STORED / "3")
    jacobi = {"degree": 2, "family": Jacobi(1, 2), "domain": (0, 5)}
    assert_close(stored["polynomial"](X), oracle.expand(X, **jacobi).sum(axis=1) + 3)
    assert stored["dependent"].rank_ == 2
    assert_close(stored["dependent"].predict(X[:, [0, 0]]), X[:, 0] ** 2)
    structure = jax.tree.structure(BasisArrays(Basis(2, **OPTIONS | {"domain": None})))
    arrays = jax.tree.unflatten(structure, map(jax.numpy.asarray, stored["basis arrays"]))
    assert_close(jax_expand(X.astype("f"), arrays), STANDARDIZED, "f")
    layer = PolynomialLinear(2, 1, **OPTIONS | {"domain": None})
    layer.load_state_dict(dict(torch.load(STORED / "3" / "state_dict.pt")))
    assert layer.basis == Basis(2, **OPTIONS)


@pytest.mark.parametrize("version", "12")
def test_an_older_state_dict_takes_the_domain_that_the_layer_was_built_with(version):
    layer = PolynomialLinear(2, 1, **OPTIONS)
    layer.load_state_dict(PolynomialLinear(2, 1, **OPTIONS | {"domain": (0, 9)}).state_dict())
    layer.load_state_dict(dict(torch.load(STORED / version / "state_dict.pt")))
    assert layer.basis == Basis(2, **OPTIONS)


def test_torch_files(folder):
    layer = PolynomialLinear(2, 1, **OPTIONS)
    layer.load_state_dict(torch.load(folder / "state_dict.pt"))
    for each in (layer, torch.load(folder / "module.pt", weights_only=False)):
        each.double().update_standardization(X)
        assert_close(each(torch.from_numpy(X)).detach()[:, 0], 2 * STANDARDIZED.sum(axis=1) + 3)


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_keras_file_in_a_fresh_process(backend, folder, tmp_path):
    np.savez(tmp_path / "case", x=X.astype(np.float32), y=STANDARDIZED)
    run_python(
        f"""
        import sys
        if "{backend}" != "tensorflow":
            sys.modules["tensorflow"] = None
        import keras, numpy as np, polycore.adapters.keras
        x, y = np.load("case.npz").values()
        model = keras.saving.load_model({str(folder / "model.keras")!r})
        np.testing.assert_allclose(model.predict(x), y, atol=1e-6)
        model.layers[0].adapt(x, reset=False)
        assert model.layers[0].count.numpy() == 24
        np.testing.assert_allclose(model.predict(x), y, atol=1e-6)
        """,
        cwd=tmp_path,
        KERAS_BACKEND=backend,
    )


def test_a_newer_format_is_refused():
    state = torch.load(STORED / "1" / "state_dict.pt")
    state._metadata[""]["version"] = 99
    config = keras.saving.load_model(STORED / "1" / "model.keras").layers[0].get_config()
    for load in (
        lambda: PolynomialLinear(2, 1, **OPTIONS).load_state_dict(state),
        lambda: PolynomialExpansion.from_config(config | {"format": 99}),
        lambda: Basis.__new__(Basis).__setstate__({"format": 99}),
        lambda: Model.__new__(Model).__setstate__({"format": 99}),
    ):
        with pytest.raises(ValueError, match="upgrade polycore"):
            load()
