"""Each operation through its public interface, beside its rivals. Frameworks load on demand."""

from functools import partial
from typing import Any

import numpy as np

import polycore
from benchmarks import rivals
from benchmarks.timing import AFTER_BLAS, CHECKED_ROWS, Call, Case, Contest
from tests import oracle


def _basis(case: Case) -> polycore.Basis:
    return polycore.Basis(case.inputs, **case.options)


def _terms(case: Case, x: np.ndarray) -> np.ndarray:
    return oracle.expand(x[:CHECKED_ROWS], **case.options)


def _gradient(case: Case, x: np.ndarray, g: np.ndarray) -> np.ndarray | None:
    is_affordable = case.inputs * g.shape[1] < 3e5
    return oracle.vjp(x[:1], g[:1], **case.options) if is_affordable else None


def _their_features(case: Case, x: Any, order: str = "C") -> Any:
    from sklearn.preprocessing import PolynomialFeatures

    return PolynomialFeatures(**{"include_bias": False} | case.options, order=order).fit(x)


def _jitted(function: Any, *arrays: np.ndarray) -> Call:
    import jax

    compiled, given = jax.jit(function), [jax.numpy.asarray(array) for array in arrays]
    return lambda: compiled(*given).block_until_ready()


def torch_call(function: Any, x: Any, g: Any, parameters: Any = ()) -> Call:
    import torch

    inputs = [x.detach().requires_grad_(), *parameters]
    return lambda: torch.autograd.grad(function(inputs[0]), inputs, g)[0]


def _host_expansions(case: Case, x: np.ndarray) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    if case.suits_scikit_learn:
        calls |= {
            f"scikit-learn {o}": partial(_their_features(case, x, o).transform, x) for o in "CF"
        }
    return calls | {name: partial(form, x) for name, form in rivals.numpy_forms(case).items()}


def _all_expansions(case: Case, x: np.ndarray) -> dict[str, Call]:
    import torch

    calls = _host_expansions(case, x)
    calls |= {name: _jitted(form, x) for name, form in rivals.jax_forms(case).items()}
    return calls | {
        name: partial(f, torch.from_numpy(x)) for name, f in rivals.torch_forms(case).items()
    }


def numpy_expand(case: Case, against: Any = _all_expansions) -> Contest:
    x = case.points()
    return Contest(
        partial(_basis(case).expand, x), against(case, x), _terms(case, x), rivals.floor(case)
    )


def numpy_expand_beside_numpy(case: Case) -> Contest:
    return numpy_expand(case, _host_expansions)


def numpy_jvp(case: Case) -> Contest:
    import jax
    import torch

    x, v = case.points(), case.random(case.inputs, 1)
    calls = {
        name: _jitted(lambda x, v, form=form: jax.jvp(form, (x,), (v,))[1], x, v)
        for name, form in rivals.jax_forms(case).items()
    }
    pair = (torch.from_numpy(x),), (torch.from_numpy(v),)
    for name, form in rivals.torch_forms(case, compile=False).items():
        calls[name] = partial(lambda form: torch.func.jvp(form, *pair)[1], form)
    expected = oracle.jvp(x[:1], v[:1], **case.options) if case.inputs < 50 else None
    return Contest(partial(_basis(case).jvp, x, v), calls, expected, rivals.floor(case))


def numpy_vjp(case: Case, compile: bool = True) -> Contest:
    import jax
    import torch

    x, g = case.points(), case.random(len(case.terms), 1)
    calls = {
        name: _jitted(lambda x, g, form=form: jax.vjp(form, x)[1](g)[0], x, g)
        for name, form in rivals.jax_forms(case).items()
    }
    for name, form in rivals.torch_forms(case, compile).items():
        calls[name] = torch_call(form, torch.from_numpy(x), torch.from_numpy(g))
    return Contest(partial(_basis(case).vjp, x, g), calls, _gradient(case, x, g))


def numpy_update(case: Case) -> Contest:
    from sklearn.preprocessing import StandardScaler

    x, basis = case.points(), _basis(case)
    first = case.options.get("include_bias", 0)  # we leave the bias's mean at 0
    calls: dict[str, Call] = {
        name: partial(lambda expand: StandardScaler().partial_fit(expand()).mean_[first:], expand)
        for name, expand in _host_expansions(case, x).items()
    }
    alone = {name: value for name, value in case.options.items() if name in ("family", "domain")}
    expected = oracle.expand(x, terms=[case.terms[first]], **alone).mean(axis=0)
    return Contest(lambda: polycore.Standardizer(basis).update(x).means[first:], calls, expected)


def _then_dot(case: Case, x: np.ndarray, coef: np.ndarray) -> dict[str, Call]:
    calls = {n: partial(lambda f: f() @ coef, f) for n, f in _host_expansions(case, x).items()}
    forms = rivals.jax_forms(case).items()
    return {**calls, **{n: _jitted(lambda x, c, f=f: f(x) @ c, x, coef) for n, f in forms}}


def numpy_evaluate(case: Case) -> Contest:
    x, coef = case.points(), case._replace(rows=1).random(len(case.terms), 1)[0]
    ours = partial(_basis(case).evaluate, x, coef)
    return Contest(ours, _then_dot(case, x, coef), _terms(case, x) @ coef, pause=AFTER_BLAS)


def beside_plain_powers(case: Case, is_backward: bool = False) -> Contest:
    """The rival is our own plain expansion of as many values."""
    plain = case._replace(extra=())
    plain = plain._replace(rows=case.rows * len(case.terms) // len(plain.terms))
    calls: list[Call] = []
    for each in (case, plain):
        operands = [each.points(), *([each.random(len(each.terms), 1)] if is_backward else [])]
        calls.append(partial(_basis(each).vjp if is_backward else _basis(each).expand, *operands))
    return Contest(calls[0], {"plain powers": calls[1]}, None)


def numpy_legendre(case: Case) -> Contest:
    x = case.points()
    theirs = partial(np.polynomial.legendre.legvander, x[:, 0], case.degree)
    return Contest(partial(_basis(case).expand, x), {"legvander": theirs}, _terms(case, x))


def torch_layer(case: Case, device: str = "cpu") -> Any:
    from polycore.adapters.torch import PolynomialExpansion

    options = case.options
    return PolynomialExpansion(case.inputs, options.pop("degree", None), device, **options)


def torch_forward(case: Case, device: str = "cpu") -> Contest:
    import torch

    x = case.points()
    tensor, forms = torch.from_numpy(x).to(device), rivals.torch_forms(case, device=device)
    calls: dict[str, Call] = {name: partial(form, tensor) for name, form in forms.items()}
    floor = rivals.floor(case) if device == "cpu" else None
    return Contest(partial(torch_layer(case, device), tensor), calls, _terms(case, x), floor)


def torch_step(case: Case, is_standardized: bool = False, device: str = "cpu") -> Contest:
    """With standardization on, the rivals still go without."""
    import torch

    layer, x, g = torch_layer(case, device), case.points(), case.random(len(case.terms), 1)
    tensors = torch.from_numpy(x).to(device), torch.from_numpy(g).to(device)
    forms = rivals.torch_forms(case, device=device)
    calls = {name: torch_call(form, *tensors) for name, form in forms.items()}
    if is_standardized:
        layer.update_standardization(x)
    expected = _gradient(case, x, g[:1] / layer.stds.cpu().numpy())
    return Contest(
        torch_call(layer, *tensors), calls, expected, unchecked=tuple(calls) * is_standardized
    )


def torch_transform(case: Case, transform: str) -> Contest:
    """Per-row derivatives of a network with one hidden layer behind the expansion."""
    import nnbma
    import torch

    forms = rivals.torch_forms(case, compile=False)
    forms["nnbma"] = nnbma.layers.PolynomialExpansion(case.inputs, case.degree)
    head = torch.nn.Sequential(
        torch.nn.Linear(len(case.terms), 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)
    )
    head.requires_grad_(False)

    def call(form: Any) -> Call:
        derivative = getattr(torch.func, transform)(lambda row: head(form(row)))
        return partial(torch.vmap(derivative), torch.from_numpy(case.points()))

    calls = {name: call(form) for name, form in forms.items()}
    return Contest(call(torch_layer(case)), calls, calls["nnbma"]()[:CHECKED_ROWS].numpy())


def torch_linear(case: Case, outputs: int, device: str = "cpu") -> Contest:
    import torch

    from polycore.adapters.torch import PolynomialLinear

    fused, layer = (
        PolynomialLinear(case.inputs, outputs, case.degree, device=device),
        torch_layer(case, device),
    )
    x, g = case.points(), case.random(outputs, 1)
    step = partial(
        torch_call,
        x=torch.from_numpy(x).to(device),
        g=torch.from_numpy(g).to(device),
        parameters=list(fused.parameters()),
    )
    apart = step(lambda x: torch.nn.functional.linear(layer(x), fused.weight, fused.bias))
    expected = _gradient(case, x, g[:1] @ fused.weight.detach().cpu().numpy())
    return Contest(step(fused), {"our layer + nn.Linear": apart}, expected)


def keras_call(
    case: Case, with_gradient: bool = False, xla: tuple[bool, ...] = (False, True)
) -> Contest:
    """Ours runs in the first mode of `xla`, the rivals in each. The batch size is left open."""
    import tensorflow as tf

    from polycore.adapters.keras import PolynomialExpansion

    x, g = case.points(), case.random(len(case.terms), 1)
    tensors = [tf.constant(x), *[tf.constant(g)] * with_gradient]

    def call(form: Any, jit_compile: bool) -> Call:
        def step(x: Any, g: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                terms = form(x)
            return terms, tape.gradient(terms, x, g)

        signature = [tf.TensorSpec([None, each.shape[1]], each.dtype) for each in tensors]
        compiled = tf.function(step if with_gradient else form, signature, False, jit_compile)
        return (lambda: compiled(*tensors)[1]) if with_gradient else partial(compiled, *tensors)

    calls = {
        f"{'XLA' if jit else 'tf.function'} {name}": call(form, jit)
        for name, form in rivals.tensorflow_forms(case).items()
        for jit in xla
    }
    layer = PolynomialExpansion(**case.options, dtype=case.dtype)
    layer.build(x.shape)
    if with_gradient:
        return Contest(call(layer, xla[0]), calls, _gradient(case, x, g))
    return Contest(call(layer, xla[0]), calls, _terms(case, x), rivals.floor(case))


def keras_fit(case: Case) -> Contest:
    """One epoch of 200 batches."""
    import keras

    from polycore.adapters.keras import PolynomialExpansion

    x = case._replace(rows=200 * case.rows).points()

    def call(layer: Any) -> Call:
        model = keras.Sequential(
            [keras.layers.Dense(case.inputs, "tanh"), layer, keras.layers.Dense(1)]
        )
        model.compile("adam", "mse")
        return partial(model.fit, x, x[:, 0], batch_size=case.rows, verbose=0)

    forms = rivals.tensorflow_forms(case).items()
    calls = {name: call(keras.layers.Lambda(form, (len(case.terms),))) for name, form in forms}
    return Contest(call(PolynomialExpansion(**case.options)), calls, None)


def sklearn_transform(case: Case, order: str = "C", kind: str = "array") -> Contest:
    import pandas as pd
    import scipy.sparse

    from polycore.adapters.sklearn import PolynomialFeatures

    x: Any = case.points()
    expected = None if kind == "csr" and case.inputs > 200 else _terms(case, x)
    if kind == "frame":
        x = pd.DataFrame(x, columns=[f"column {j}" for j in range(case.inputs)])
    elif kind == "csr":
        x = scipy.sparse.random_array(
            x.shape, density=min(10 / case.inputs, 0.2), format="csr", dtype=case.dtype, rng=0
        )
        expected = None if expected is None else _terms(case, x[:CHECKED_ROWS].toarray())
    ours = PolynomialFeatures(**{"include_bias": False} | case.options, order=order).fit(x)
    if case.suits_scikit_learn:
        theirs = {f"scikit-learn {order}": partial(_their_features(case, x, order).transform, x)}
    else:
        theirs = {
            name: partial(lambda form: np.asarray(form(x), order=order), form)
            for name, form in rivals.numpy_forms(case).items()
        }
    return Contest(
        partial(ours.transform, x),
        dict(theirs),
        expected,
        None if kind == "csr" else rivals.floor(case),
    )


def _regression(case: Case, linear_model: str, is_skewed: bool = False) -> tuple[Any, ...]:
    from sklearn import linear_model as models
    from sklearn.pipeline import make_pipeline

    from polycore.adapters.sklearn import PolynomialRegressor

    x = 4 * case.points() - 3
    if is_skewed:
        x = x[:, :1] + x / 300
    y = x[:, 0] * x[:, -1] + case.random(1, 1)[:, 0]
    pipeline = make_pipeline(_their_features(case, x), getattr(models, linear_model)())
    return PolynomialRegressor(case.degree), pipeline, x, y


def sklearn_fit(
    case: Case, linear_model: str = "LinearRegression", is_skewed: bool = False
) -> Contest:
    ours, pipeline, x, y = _regression(case, linear_model, is_skewed)
    residuals = [np.linalg.norm(model.fit(x, y).predict(x) - y) for model in (ours, pipeline)]
    if residuals[0] > residuals[1] * (1 + 1e-6) + 1e-6:
        raise AssertionError("our fit is not the least-squares one")
    return Contest(
        partial(ours.fit, x, y),
        {f"{linear_model} pipeline": partial(pipeline.fit, x, y)},
        None,
        pause=AFTER_BLAS,
    )


def sklearn_predict(case: Case) -> Contest:
    ours, pipeline, x, y = _regression(case._replace(rows=5000), "LinearRegression")
    ours.fit(x, y), pipeline.fit(x, y)
    x = 4 * case.points() - 3
    calls: dict[str, Call] = {"pipeline": partial(pipeline.predict, x)}
    unchecked = _then_dot(case, x, ours.coef_) if case.rows > 1 else {}  # they add no intercept
    expected = _terms(case, x) @ ours.coef_ + ours.intercept_
    return Contest(
        partial(ours.predict, x),
        calls | unchecked,
        expected,
        unchecked=tuple(unchecked),
        pause=AFTER_BLAS,
    )


def dask_expand(case: Case) -> Contest:
    """Expanding, then the mean of each term."""
    import dask.array as da

    from polycore.adapters.dask import expand

    x = case.points()
    lazy, width = da.from_array(x, chunks=(case.rows // 8, -1)), len(case.terms)
    theirs = lazy.map_blocks(
        _their_features(case, x).transform, chunks=(lazy.chunks[0], (width,)), meta=x[:0]
    )
    ours = expand(lazy, _basis(case)).mean(axis=0)
    return Contest(
        ours.compute,
        {"map_blocks(scikit-learn)": theirs.mean(axis=0).compute},
        x[:, :1].mean(axis=0),
    )
