"""Pipelines convert with skl2onnx, and run in onnxruntime alone."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from polycore.adapters.sklearn import PolynomialFeatures, PolynomialRegressor, PolynomialRegressorCV
from tests import oracle
from tests.processes import run_python
from tests.strategies import FAMILIES, bases, sample

X = sample((50, 3))
Y = 1 + X[:, 0] * X[:, 1] - X[:, 2] ** 3


def run(model, x, **options):
    """The first output of the converted model. x is an array or a frame."""
    converted = to_onnx(model, x[:1], **options)
    onnx.checker.check_model(converted, full_check=True)
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    feed = {"X": x} if isinstance(x, np.ndarray) else {name: x[[name]].to_numpy() for name in x}
    return session.run(None, feed)[0]


@settings(max_examples=25)
@given(bases(families=FAMILIES), st.sampled_from([np.float32, np.float64]))
def test_the_terms(case, dtype):
    d, options = case
    x = sample((7, d), dtype)
    if options.get("family", "power") != "power" and options.get("domain") is None:
        options = options | {"domain": (-1, 1)}  # or it would be learned
    terms = run(PolynomialFeatures(**{"include_bias": False} | options).fit(x), x)
    assert terms.dtype == dtype
    oracle.assert_close(terms, oracle.expand(x, **options), dtype)


@pytest.mark.parametrize("opset", [11, None])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_the_regressor_on_years(dtype, opset):
    x = np.column_stack([np.arange(2000, 2026), np.arange(26) ** 2 % 7])
    y = np.column_stack([(x[:, 0] - 2010) ** 3 + x[:, 1], x.prod(axis=1)])
    out = run(PolynomialRegressor(3).fit(x, y), x.astype(dtype), target_opset=opset)
    assert out.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_allclose(out, y, rtol=4 * np.finfo(out.dtype).eps + 1e-12, atol=1e-12)


def test_rows_whose_terms_cancel_keep_their_digits():
    x = np.array([10.0**power for power in range(6)] + [3e5, 7e5])[:, None]
    y = np.column_stack([1 + x + x**2, 5 - x**2])
    model = PolynomialRegressor(2).fit(x, y)
    assert_allclose(run(model, x), y, rtol=1e-12)
    x = np.sort(np.exp(4 * X[:, :1]), axis=0)
    model = PolynomialRegressor(12).fit(x, Y)
    assert_allclose(run(model, x)[:, 0], model.predict(x), rtol=1e-11)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), PolynomialFeatures(3), Ridge()),
        make_pipeline(PolynomialFeatures(3, family="hermite"), PolynomialRegressor(1)),
        make_pipeline(StandardScaler(), PolynomialRegressor(terms=[(0, 1)], fit_intercept=False)),
        PolynomialRegressor(0),
        make_pipeline(StandardScaler(), PolynomialRegressorCV()),
        GridSearchCV(make_pipeline(PolynomialRegressor()), {"polynomialregressor__degree": [1, 3]}),
    ],
)
def test_pipelines(model):
    x = X.astype(np.float32)
    assert_allclose(run(model.fit(x, Y), x)[:, 0], model.predict(x), rtol=1e-4, atol=1e-4)


def test_a_classifier():
    x = X.astype(np.float32)
    model = make_pipeline(PolynomialFeatures(), LogisticRegression()).fit(x, Y > 1)
    assert_array_equal(run(model, x), model.predict(x))


def test_frames():
    frame = pd.DataFrame({"a": np.float32(X[:, 0]), "level": np.arange(50) % 12})
    encoder = make_column_transformer((OneHotEncoder(), ["level"]), (PolynomialFeatures(), ["a"]))
    for model in (make_pipeline(encoder, PolynomialRegressor(1)), PolynomialRegressor()):
        assert_allclose(run(model.fit(frame, Y), frame)[:, 0], model.predict(frame), atol=1e-5)


def test_it_runs_without_polycore(tmp_path):
    (tmp_path / "model.onnx").write_bytes(
        to_onnx(PolynomialRegressor(3).fit(X, Y), X[:1]).SerializeToString()
    )
    printed = run_python(
        """
        import sys
        sys.modules["polycore"] = sys.modules["sklearn"] = None
        import numpy, onnxruntime
        session = onnxruntime.InferenceSession("model.onnx")
        print(session.run(None, {"X": numpy.array([[2.0, 3, 1]])})[0].item())
        print(len(session.run(None, {"X": numpy.empty((0, 3))})[0]))
        """,
        cwd=tmp_path,
    )
    assert_allclose(list(map(float, printed.split())), [6, 0])


def test_what_cannot_be_converted():
    with pytest.raises(NotFittedError):
        to_onnx(PolynomialRegressor(), X)
    with pytest.raises(ValueError, match=r"expected numbers of shape \[None, 3\]"):
        to_onnx(PolynomialFeatures().fit(X), X[:, :2])
    with pytest.raises(ValueError, match="at least 11"):
        to_onnx(PolynomialFeatures().fit(X), X, target_opset=10)
