"""Files that users stored with a release. They are never regenerated."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import torch

from polycore import Basis
from polycore.adapters.keras import PolynomialExpansion
from polycore.adapters.torch import PolynomialLinear
from tests import oracle
from tests.oracle import assert_close
from tests.processes import ROOT, run_python

FOLDER = ROOT / "tests" / "stored" / "1"
X = np.array([[a, b] for a in (0.0, 1, 2, 4) for b in (1.0, 2, 5)])
OPTIONS = {"terms": [(0,), (0, 1, 1)], "family": "legendre", "domain": (0, 5)}
MEANS, STDS = oracle.statistics(X, **OPTIONS)
STANDARDIZED = (oracle.expand(X, **OPTIONS) - MEANS) / STDS


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles():
    stored, frame = (
        pickle.loads((FOLDER / "objects.pickle").read_bytes()),
        pd.DataFrame(X, columns=["a", "b"]),
    )
    assert stored["basis"] == Basis(2, **OPTIONS)
    assert_close(stored["standardizer"].update(X).expand(X), STANDARDIZED)
    assert stored["standardizer"].count == 24
    learned = {"degree": 2, "include_bias": True, "family": "chebyshev", "domain": ([0, 1], [4, 5])}
    assert_close(stored["features"].transform(frame), oracle.expand(X, **learned))
    assert stored["regressor"].equation() == "y = 1 + 2 a + 3 a b + b^2"
    assert_close(stored["regressor"].predict(frame[:2]), [2, 5])


def test_torch_files():
    layer = PolynomialLinear(2, 1, **OPTIONS)
    layer.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    for each in (layer, torch.load(FOLDER / "module.pt", weights_only=False)):
        each.double().update_standardization(X)
        assert_close(each(torch.from_numpy(X)).detach()[:, 0], 2 * STANDARDIZED.sum(axis=1) + 3)


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_keras_file_in_a_fresh_process(backend, tmp_path):
    np.savez(tmp_path / "case", x=X.astype(np.float32), y=STANDARDIZED)
    run_python(
        f"""
        import sys
        if "{backend}" != "tensorflow":
            sys.modules["tensorflow"] = None
        import keras, numpy as np, polycore.adapters.keras
        x, y = np.load("case.npz").values()
        model = keras.saving.load_model({str(FOLDER / "model.keras")!r})
        np.testing.assert_allclose(model.predict(x), y, atol=1e-6)
        """,
        cwd=tmp_path,
        KERAS_BACKEND=backend,
    )


def test_a_newer_format_is_refused():
    state = torch.load(FOLDER / "state_dict.pt")
    state._metadata[""]["version"] = 99
    config = keras.saving.load_model(FOLDER / "model.keras").layers[0].get_config()
    for load in (
        lambda: PolynomialLinear(2, 1, **OPTIONS).load_state_dict(state),
        lambda: PolynomialExpansion.from_config(config | {"format": 99}),
        lambda: Basis.__new__(Basis).__setstate__({"format": 99}),
    ):
        with pytest.raises(ValueError, match="upgrade polycore"):
            load()
