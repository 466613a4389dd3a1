"""The TensorFlow function and the Keras layer on TensorFlow, in every mode."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from polycore import Basis
from polycore.adapters.keras import PolynomialExpansion
from polycore.adapters.tensorflow import arrays, context, expand, function
from polycore.kernels.cpu import launch as cpu
from tests import oracle
from tests.oracle import assert_close
from tests.processes import run_python
from tests.strategies import sample

BASIS, X = Basis(3, 3), sample((4, 3))
MEANS, STDS = oracle.statistics(sample((30, 3)), degree=3)


def ours(x):
    return expand(x, BASIS, statistics=(MEANS, STDS))


def plain(x):
    columns = []
    for first, *rest in oracle.list_terms(3, 3):
        columns.append(x[..., first])
        for column in rest:
            columns[-1] *= x[..., column]
    return (tf.stack(columns, -1) - MEANS) / STDS


def reverse(f):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = tf.sin(f(x) / 4)
        return tape.gradient(out, x)

    return gradient


def forward(f):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            out = f(x)
        return accumulator.jvp(out)

    return tangent


def jacobian(f, method="jacobian"):
    def matrix(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = f(x)
        return getattr(tape, method)(out, x)

    return matrix


def tangent_in_the_gradient_only(f):
    def tangent(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = f(x)
        return forward(lambda g: tape.gradient(out, x, g))(tf.sin(out))

    return tangent


def graph(f, rows=None, **options):
    return tf.function(f, [tf.TensorSpec([rows, 3], tf.float64)], autograph=False, **options)


MODES = {
    "value": lambda f: f,
    "gradient": reverse,
    "third order": lambda f: reverse(reverse(reverse(f))),
    "forward": forward,
    "forward twice": lambda f: forward(forward(f)),
    "forward over reverse": lambda f: forward(reverse(f)),
    "reverse over forward": lambda f: reverse(forward(f)),
    "tangent in the gradient only": tangent_in_the_gradient_only,
    "jacobian": jacobian,
    "batch hessian": lambda f: jacobian(reverse(f), "batch_jacobian"),
    "vectorized_map": lambda f: lambda x: tf.vectorized_map(reverse(f), x),
}
CONTEXTS = {
    "eager": lambda f: f,
    "graph": lambda f: graph(f, 4),
    "any batch": graph,
    "xla": lambda f: graph(f, jit_compile=True),
}


@pytest.fixture
def kernel_calls(monkeypatch):
    """The kernels that ran, with small jobs sent to them too."""
    monkeypatch.setattr(function, "SMALLEST_KERNEL_JOB", 0)
    calls = []
    for name in ("forward", "vjp"):
        run = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda *a, name=name, run=run: (calls.append(name), run(*a)))
    return calls


@pytest.mark.parametrize("wrap", CONTEXTS)
@pytest.mark.parametrize("mode", MODES)
def test_equals_plain_operations(mode, wrap, kernel_calls):
    x = tf.constant(X)
    assert_close(CONTEXTS[wrap](MODES[mode](ours))(x), MODES[mode](plain)(x))
    if mode == "gradient":
        assert kernel_calls == ([] if wrap == "xla" else ["forward", "vjp"])


@pytest.mark.parametrize("rows", [4, None])
@pytest.mark.parametrize("mode", ["third order", "forward", "forward over reverse", "jacobian"])
def test_derivatives_from_outside_a_graph(mode, rows, kernel_calls):
    x = tf.constant(X)
    assert_close(MODES[mode](graph(ours, rows))(x), MODES[mode](plain)(x))


def test_a_traced_function_needs_lowered_to_be_compiled_later(kernel_calls):
    forced = graph(lambda x: expand(x, BASIS, lowered=True)).get_concrete_function()
    assert_close(graph(forced, jit_compile=True)(X), oracle.expand(X, degree=3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="PyFunc"):
        graph(graph(ours).get_concrete_function(), jit_compile=True)(X)


def test_kernels_run_in_fit_and_in_parallel_maps(monkeypatch, kernel_calls):
    monkeypatch.setattr(function, "SMALLEST_KERNEL_JOB", 2**13)
    x = sample((2100, 3), np.float32)
    model = keras.Sequential([keras.layers.Dense(3), PolynomialExpansion(3), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x[:, 0], batch_size=1000, verbose=0)
    assert kernel_calls[-4:] == ["forward", "vjp"] * 2  # the last batch is too small for them
    kernel_calls.clear()
    batches = tf.data.Dataset.from_tensors(sample((120_000, 3))).repeat(6)
    expected = oracle.expand(sample((120_000, 3)), degree=3)
    for terms in batches.map(model.layers[1], num_parallel_calls=3):
        assert_close(terms, expected)
    assert kernel_calls == ["forward"] * 6


@pytest.mark.parametrize("wrap", ["eager", "any batch"])
def test_the_output_is_not_copied(wrap, monkeypatch):
    addresses, empty = [], arrays._SPACE.empty

    def recording(*arguments):
        array = empty(*arguments)
        addresses.append(array.ctypes.data)
        return array

    monkeypatch.setattr(arrays._SPACE, "empty", recording)
    assert [np.asarray(CONTEXTS[wrap](ours)(sample((5000, 3)))).ctypes.data] == addresses


def test_with_an_accelerator_graphs_stay_off_the_host(monkeypatch, kernel_calls):
    monkeypatch.setattr(context, "_has_accelerator", lambda: True)
    assert_close(graph(reverse(ours))(X), reverse(plain)(tf.constant(X)))
    assert not kernel_calls


def test_large_integers_are_standardized_before_rounding():
    x, statistics = [[1_700_000_000], [1_700_000_002]], (np.float64([1_700_000_001]), np.ones(1))
    out = expand(x, Basis(1, 1), statistics=statistics)
    assert (out.dtype, out.numpy().tolist()) == (tf.float32, [[-1], [1]])


def test_bad_input():
    with pytest.raises(TypeError, match="string"):
        expand(["a", "b", "c"], BASIS)
    with pytest.raises(ValueError, match="statistics"):
        expand(X, BASIS, statistics=(MEANS[:3], STDS[:3]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(ours, [tf.TensorSpec([None, None], tf.float64)])(np.ones((900, 4)))


def test_adapt_on_a_dataset():
    layer, x = PolynomialExpansion(3), sample((30, 3))
    layer.adapt(tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(7))
    assert_close([layer.means, layer.stds], [MEANS, STDS])


def test_statistics_that_arrive_after_tracing_get_their_precision():
    model, x = (
        keras.Sequential([keras.Input((1,)), PolynomialExpansion(2)]),
        np.float32([[1e6], [1e6 + 2]]),
    )
    model.predict(x, verbose=0)
    model.layers[0].adapt(x)
    assert_close(model.predict(x, verbose=0), [[-1, -1], [1, 1]], "f")


def test_exports_run_without_polycore(tmp_path):
    layer, x = PolynomialExpansion(3), sample((600, 3), np.float32) + 20
    model = keras.Sequential([keras.Input((3,)), layer, keras.layers.Dense(2)])
    layer.adapt(x)
    np.savez(tmp_path / "case", x=x, y=model.predict(x, batch_size=600, verbose=0))
    model.export(tmp_path / "saved", verbose=False)
    converter = tf.lite.TFLiteConverter
    (tmp_path / "saved.tflite").write_bytes(
        converter.from_saved_model(str(tmp_path / "saved")).convert()
    )
    (tmp_path / "direct.tflite").write_bytes(converter.from_keras_model(model).convert())
    run_python(
        """
        import sys, numpy as np, tensorflow as tf
        sys.modules["polycore"] = None
        x, y = np.load("case.npz").values()
        saved = tf.saved_model.load("saved")
        np.testing.assert_allclose(saved.serve(x), y, atol=1e-4)
        for path in ("saved.tflite", "direct.tflite"):
            lite = tf.lite.Interpreter(path)
            (given,), (result,) = lite.get_input_details(), lite.get_output_details()
            lite.resize_tensor_input(given["index"], x.shape)
            lite.allocate_tensors()
            lite.set_tensor(given["index"], x)
            lite.invoke()
            np.testing.assert_allclose(lite.get_tensor(result["index"]), y, atol=1e-4)
        """,
        cwd=tmp_path,
    )


@pytest.mark.parametrize("wrap", ["eager", "any batch", "xla"])
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_halves_are_float32_rounded_once(dtype, wrap, kernel_calls):
    def step(x, g):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = expand(x, BASIS)
        return out, tape.gradient(out, x, g)

    # Eighths, whose products and sums are exact in float32 in any order.
    x, g = (tf.constant((sample((70, k), seed=k) * 8).round() / 8, dtype) for k in (3, 19))
    expected = oracle.expand(x, degree=3), oracle.vjp(x, np.float64(g), degree=3)
    signature = [tf.TensorSpec([None, k], dtype) for k in (3, 19)]
    call = step if wrap == "eager" else tf.function(step, signature, False, wrap == "xla")
    for actual, exact in zip(call(x, g), expected, strict=True):
        assert actual.dtype == dtype
        assert (actual.numpy() == exact.astype(dtype.as_numpy_dtype)).all()
    assert len(kernel_calls) == (0 if wrap == "xla" else 2)


def test_an_export_keeps_integers_out_of_float64_where_it_can(tmp_path):
    x = np.int32([[0], [2]])
    for start, is_wide in [(0, False), (1_700_000_000, True)]:
        model = keras.Sequential([keras.Input((1,), dtype="int32"), PolynomialExpansion(2)])
        model.layers[0].adapt(start + x)
        model.export(tmp_path / str(start), verbose=False)
        served = tf.saved_model.load(tmp_path / str(start))
        assert_close(served.serve(start + x), [[-1, -1], [1, 1]], "f")
        operations = served.serve.concrete_functions[0].graph.get_operations()
        assert (
            any(op.type == "Mul" and op.outputs[0].dtype == tf.float64 for op in operations)
            == is_wide
        )
