"""The TensorFlow function and the Keras layer on TensorFlow, in every mode."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from polycore import Basis, Jacobi, Standardizer, derivatives
from polycore.adapters.keras import PolynomialExpansion
from polycore.adapters.tensorflow import expand, kernels, operation, routing
from polycore.arrays import memory
from polycore.arrays.spaces import HOST
from tests import oracle
from tests.oracle import assert_close
from tests.processes import run_python
from tests.strategies import sample
from tests.test_tensorflow_derivatives import forward

BASIS, X = Basis(3, 3), sample((4, 3))
MEANS, STDS = oracle.statistics(sample((30, 3)), degree=3)


def ours(x):
    return expand(x, BASIS, statistics=(MEANS, STDS))


def plain(x):
    places = np.array([(*term, 3, 3)[:3] for term in oracle.list_terms(3, 3)]).T
    padded = tf.concat([x, tf.ones_like(tf.stop_gradient(x)[..., :1])], -1)
    a, b, c = (padded[..., None, :] @ np.eye(4)[:, place] for place in places)
    return ((a * b * c)[..., 0, :] - MEANS) / STDS


def reverse(f):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = tf.sin(f(x) / 4)
        return tf.convert_to_tensor(tape.gradient(out, x))

    return gradient


def jacobian(f):
    def matrix(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = f(x)
        return tape.jacobian(out, x)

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


def picked_rows(f):
    """Its gradient reaches f as `IndexedSlices`."""
    return reverse(lambda x: tf.gather(f(x), [2, 0, 2]))


CONTEXTS = {
    "eager": lambda f: f,
    "graph": lambda f: graph(f, 4),
    "any batch": graph,
    "xla": lambda f: graph(f, jit_compile=True),
}


@pytest.fixture
def kernel_calls(monkeypatch):
    """The kernels that ran, with their numbers of directions. Small jobs are sent to them too."""
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", 0)
    calls = []

    def record(name, run, terms, *arrays):
        calls.append((name, len(terms.directions)))
        run(terms, *arrays)

    for name in ("expand", "pull_back"):
        run = functools.partial(record, name, getattr(HOST.kernels, name))
        monkeypatch.setattr(HOST.kernels, name, run)
    return calls


def highest_order(kernel_calls):
    return max(directions + (name == "pull_back") for name, directions in kernel_calls)


@pytest.mark.parametrize("wrap", ["eager", "graph", "any batch"])
@pytest.mark.parametrize(
    ("mode", "last"),
    [(reverse, ("pull_back", 0)), (picked_rows, ("pull_back", 0)), (forward, ("expand", 1))],
)
def test_a_derivative_takes_one_more_kernel(mode, last, wrap, kernel_calls):
    x = tf.constant(X)
    assert_close(CONTEXTS[wrap](mode(ours))(x), mode(plain)(x))
    assert set(kernel_calls) - {("expand", 0)} == {last}


@pytest.mark.parametrize("wrap", ["eager", "graph"])
def test_a_tangent_in_the_gradient_only(wrap, kernel_calls):
    x, mode = tf.constant(X), tangent_in_the_gradient_only
    assert_close(CONTEXTS[wrap](mode(ours))(x), mode(plain)(x))
    assert kernel_calls


@pytest.mark.parametrize(
    ("mode", "order"),
    [
        (lambda f: reverse(reverse(reverse(f))), 3),
        (lambda f: forward(reverse(f)), 2),
        (jacobian, 1),
    ],
)
def test_derivatives_from_outside_a_graph(mode, order, kernel_calls):
    assert_close(mode(graph(ours))(tf.constant(X)), mode(plain)(tf.constant(X)))
    assert highest_order(kernel_calls) >= order


@pytest.mark.parametrize("mode", [forward, lambda f: forward(forward(f)), reverse])
def test_small_work_whose_slope_is_x_plus_x(mode):
    squares = mode(lambda x: expand(x, Basis(3, 2, max_interaction=1)))
    assert_close(graph(squares)(X), squares(tf.constant(X)))


def test_more_directions_than_a_kernel_takes(monkeypatch, kernel_calls):
    monkeypatch.setattr(operation, "MOST_DIRECTIONS", 1)
    x, thrice = tf.constant(X), lambda f: reverse(reverse(reverse(f)))
    assert_close(thrice(ours)(x), thrice(plain)(x))
    assert highest_order(kernel_calls) == 2


def test_xla_takes_a_number_of_rows_that_depends_on_the_data():
    call = graph(lambda x: reverse(ours)(tf.boolean_mask(x, x[:, 0] > 0)), jit_compile=True)
    x = sample((40, 3))
    assert_close(call(x), reverse(plain)(tf.constant(x[x[:, 0] > 0])))


@pytest.mark.parametrize("shape", [None, [None, None], [None, None, 3]])
def test_shapes_that_a_graph_leaves_open(shape):
    call = tf.function(reverse(ours), [tf.TensorSpec(shape, tf.float64)], autograph=False)
    for rows in (4, 900):
        x = tf.constant(sample((rows, 3) if shape == [None, None] else (2, rows // 2, 3)))
        assert_close(call(x), reverse(plain)(x))
        if not shape or shape[-1] is None:
            with pytest.raises(tf.errors.InvalidArgumentError):
                call(np.ones((rows * 3, 4)))


@pytest.mark.parametrize("wrap", ["eager", "graph"])
@pytest.mark.parametrize("cotangent", [np.ones((4, 19), "f"), np.ones((4, 18)), np.ones(())])
def test_a_cotangent_of_another_type_or_shape_is_refused(cotangent, wrap, kernel_calls):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = ours(x)
        return tape.gradient(out, x, tf.constant(cotangent))

    with pytest.raises(ValueError, match=r"expected float64 with shape \(4, 19\)"):
        CONTEXTS[wrap](gradient)(tf.constant(X))


def test_statistics_are_not_differentiated():
    means, x = tf.Variable(MEANS), tf.constant(X)
    for wrap in ("eager", "any batch"):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = CONTEXTS[wrap](lambda x: expand(x, BASIS, statistics=(means, STDS)))(x)
        assert not tape.gradient(out, means, unconnected_gradients="zero").numpy().any()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_far_domain_survives_constant_folding(jit_compile):
    basis = Basis(1, 1, family="legendre", domain=(1.7e9, 1.7e9 + 3700))
    call = tf.function(lambda x: expand(x, basis), jit_compile=jit_compile)
    assert_close(call(tf.constant([[1.7e9]])), [[-1]], "f")


@pytest.mark.parametrize("rows", [4, None])
def test_a_gradient_that_is_traced_lowered_can_be_compiled_later(rows):
    layer, x = PolynomialExpansion(3, lowered=True), np.float32(X)
    layer.adapt(sample((30, 3)))
    signature = [tf.TensorSpec([rows, 3])]
    traced = tf.function(reverse(layer), signature, autograph=False).get_concrete_function()
    compiled = tf.function(traced, signature, autograph=False, jit_compile=True)
    assert_close(compiled(x), reverse(plain)(tf.constant(X)), "f")


def test_a_traced_function_needs_lowered_to_be_compiled_later(kernel_calls):
    forced = graph(lambda x: expand(x, BASIS, lowered=True)).get_concrete_function()
    assert_close(graph(forced, jit_compile=True)(X), oracle.expand(X, degree=3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="PyFunc"):
        graph(graph(ours).get_concrete_function(), jit_compile=True)(X)


def test_kernels_run_in_fit_and_in_parallel_maps(monkeypatch, kernel_calls):
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", 2**15)
    x = sample((2100, 3), np.float32)
    model = keras.Sequential([keras.layers.Dense(3), PolynomialExpansion(3), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x[:, 0], batch_size=1000, verbose=0)
    assert kernel_calls[-4:] == [("expand", 0), ("pull_back", 0)] * 2  # the last batch is small
    kernel_calls.clear()
    batches = tf.data.Dataset.from_tensors(sample((120_000, 3))).repeat(6)
    exact = oracle.expand(sample((120_000, 3)), degree=3)
    for terms in batches.map(model.layers[1], num_parallel_calls=3):
        assert_close(terms, exact)
    assert kernel_calls == [("expand", 0)] * 6


@pytest.mark.parametrize("wrap", ["eager", "any batch"])
def test_the_output_is_not_copied(wrap, monkeypatch):
    addresses, empty = [], kernels._SPACE.empty

    def recording(*arguments):
        array = empty(*arguments)
        addresses.append(array.ctypes.data)
        return array

    monkeypatch.setattr(kernels._SPACE, "empty", recording)
    assert [np.asarray(CONTEXTS[wrap](ours)(sample((5000, 3)))).ctypes.data] == addresses


@pytest.mark.parametrize("wrap", ["eager", "any batch"])
def test_a_large_output_is_reused_only_once_it_is_freed(wrap):
    memory.release()
    call, x = CONTEXTS[wrap](lambda x: expand(x, BASIS)), tf.constant(sample((30_000, 3)))
    held = call(x)
    address, view = np.asarray(held).ctypes.data, tf.reshape(held, [-1])
    del held
    other = call(x * 2)
    assert_close(view.numpy().reshape(-1, 19), oracle.expand(x, degree=3))
    del view
    assert np.asarray(call(x)).ctypes.data == address != np.asarray(other).ctypes.data


def test_with_an_accelerator_graphs_stay_off_the_host(monkeypatch, kernel_calls):
    monkeypatch.setattr(routing, "_has_accelerator", lambda: True)
    assert_close(graph(reverse(ours))(X), reverse(plain)(tf.constant(X)))
    assert not kernel_calls
    # A branch would wait for the device.
    traced = tf.function(reverse(ours), autograph=False).get_concrete_function(
        tf.TensorSpec([4, 3])
    )
    assert not [op for op in traced.graph.get_operations() if op.type.endswith("If")]


def test_large_integers_are_standardized_before_rounding():
    x, statistics = [[1_700_000_000], [1_700_000_002]], (np.float64([1_700_000_001]), np.ones(1))
    out = expand(x, Basis(1, 1), statistics=statistics)
    assert (out.dtype, out.numpy().tolist()) == (tf.float32, [[-1], [1]])


def test_dtype_is_what_integers_become():
    assert expand([[1]], Basis(1, 2), dtype="float64").dtype == tf.float64
    assert expand([[1.0]], Basis(1, 2), dtype="float64").dtype == tf.float32


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_halves_that_cannot_resolve_the_domain_are_refused(wrap):
    years = Basis(1, 2, domain=(2000, 2025))
    with pytest.raises(ValueError, match="bfloat16, which cannot tell apart"):
        wrap(lambda x: expand(x, years))(tf.constant([[2012]], tf.bfloat16))


@pytest.mark.parametrize("wrap", ["eager", "graph", "any batch", "xla"])
def test_a_standardizer_is_followed(wrap):
    options = {"degree": 3, "family": Jacobi(0.5, 2), "domain": (-2, 3)}
    standardizer, x = Standardizer(Basis(3, **options)), sample((30, 3))
    call = CONTEXTS[wrap](lambda x: expand(x, standardizer))
    assert_close(call(X), oracle.expand(X, **options))
    for stop in (10, 30):
        means, stds = oracle.statistics(x[:stop], **options)
        standardizer.update(x[:stop], reset=True)
        assert_close(call(X), (oracle.expand(X, **options) - means) / stds)


def test_a_standardizer_is_exported_as_it_stands(tmp_path):
    standardizer, x = Standardizer(Basis(1, 1)).update([[0], [4]]), np.float32([[6]])
    module = Served(lambda x: expand(x, standardizer))
    tf.saved_model.save(module, tmp_path / "first")
    assert_close(serve(tmp_path / "first", x), [[2]], "f")
    standardizer.update([[9]])
    with pytest.raises(ValueError, match="has since been updated"):
        tf.saved_model.save(module, tmp_path / "refused")


def test_bad_input():
    with pytest.raises(TypeError, match="string"):
        expand(["a", "b", "c"], BASIS)
    with pytest.raises(ValueError, match="statistics"):
        expand(X, BASIS, statistics=(MEANS[:3], STDS[:3]))
    with pytest.raises(TypeError, match="int32, expected a float type"):
        expand(X, BASIS, dtype="int32")


def test_adapt_on_a_dataset():
    layer, x = PolynomialExpansion(3), sample((30, 3))
    layer.adapt(tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(7))
    assert_close([layer.means, layer.stds], [MEANS, STDS])


@pytest.mark.parametrize("way", ["small", "kernel", "xla", "lowered"])
def test_a_traced_gradient_gets_the_precision_of_later_statistics(way):
    x = np.float32([[1e5], [1e7], [1e9]] * (500 if way == "kernel" else 1))
    layer = PolynomialExpansion(6, lowered=way == "lowered")
    layer.build(x.shape)
    call = tf.function(reverse(layer), autograph=False, jit_compile=way == "xla")
    call(tf.constant(x))
    layer.adapt(x)
    means, stds = oracle.statistics(x, degree=6)
    cotangent = np.cos((oracle.expand(x, degree=6) - means) / stds / 4) / 4
    assert_close(call(tf.constant(x)) * 1e9, oracle.vjp(x, cotangent / stds, degree=6) * 1e9, "f")


class Served(tf.Module):
    def __init__(self, layer, nested=False):
        self.layer = layer
        inner = tf.function(layer, autograph=False) if nested else layer
        self.serve = tf.function(lambda x: inner(x), [tf.TensorSpec([None, 1])], autograph=False)


def serve(path, x):
    loaded = tf.saved_model.load(path)  # its function does not keep its variables alive
    return loaded.serve(x)


@pytest.mark.parametrize("nested", [False, True])
def test_a_function_traced_with_kernels_is_not_saved(nested, tmp_path):
    module, x = Served(PolynomialExpansion(3), nested), sample((4000, 1), np.float32)
    traced = module.serve.get_concrete_function()
    with pytest.raises(ValueError, match="lowered=True"):
        tf.saved_model.save(module, tmp_path / "refused", traced)
    tf.saved_model.save(module, tmp_path / "saved", module.serve)
    assert b"PyFunc" not in (tmp_path / "saved" / "saved_model.pb").read_bytes()
    assert_close(serve(tmp_path / "saved", x), oracle.expand(x, degree=3), "f")


def test_a_function_traced_lowered_is_saved_and_converted(tmp_path):
    module, x = Served(PolynomialExpansion(3, lowered=True)), sample((4000, 1), np.float32)
    module.layer.adapt(x)
    traced = module.serve.get_concrete_function()
    tf.saved_model.save(module, tmp_path, traced)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    [served] = loaded.signatures["serving_default"](tf.constant(x)).values()
    assert_close(served, module.layer(x), "f")
    # Given the module too, the converter would leave every Keras weight unfrozen.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    lite = tf.lite.Interpreter(model_content=converter.convert())
    (given,), (result,) = lite.get_input_details(), lite.get_output_details()
    lite.allocate_tensors()
    lite.set_tensor(given["index"], x[:1])
    lite.invoke()
    assert_close(lite.get_tensor(result["index"]), module.layer(x[:1]), "f")


def test_a_second_export_is_not_left_in_float32(tmp_path):
    module, x = Served(PolynomialExpansion(6)), np.float32([[1e5], [1e7], [1e9]])
    module.layer.build(x.shape)
    tf.saved_model.save(module, tmp_path / "first")
    module.layer.adapt(x)
    tf.saved_model.save(module, tmp_path / "second")
    assert_close(serve(tmp_path / "second", x), module.layer(x), "f")


def test_an_export_keeps_the_digits_of_integers_in_a_far_domain(tmp_path):
    layer = PolynomialExpansion(1, domain=(1_700_000_000, 1_700_000_002))
    keras.Sequential([keras.Input((1,), dtype="int32"), layer]).export(tmp_path, verbose=False)
    assert_close(serve(tmp_path, np.int32([[1_700_000_002]])), [[1]], "f")


def test_exports_run_without_polycore(tmp_path):
    layer, x = PolynomialExpansion(3, domain=(17.1, 22)), sample((600, 3), np.float32) + 20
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
    exacts = oracle.expand(x, degree=3), oracle.vjp(x, np.float64(g), degree=3)
    signature = [tf.TensorSpec([None, k], dtype) for k in (3, 19)]
    call = step if wrap == "eager" else tf.function(step, signature, False, wrap == "xla")
    for actual, exact in zip(call(x, g), exacts, strict=True):
        assert actual.dtype == dtype
        assert (actual.numpy() == exact.astype(dtype.as_numpy_dtype)).all()
    assert len(kernel_calls) == (0 if wrap == "xla" else 2)


def test_an_export_of_integers_needs_float64_only_far_from_zero(tmp_path):
    x = np.int32([[0], [2]])
    for start in (1_700_000_000, 0):
        model = keras.Sequential([keras.Input((1,), dtype="int32"), PolynomialExpansion(2)])
        model.layers[0].adapt(start + x)
        model.export(path := str(tmp_path / str(start)), verbose=False)
        assert_close(serve(path, start + x), [[-1, -1], [1, 1]], "f")
    content = tf.lite.TFLiteConverter.from_saved_model(path).convert()
    tensors = tf.lite.Interpreter(model_content=content).get_tensor_details()
    assert np.float64 not in [tensor["dtype"] for tensor in tensors]


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_large_output_is_pooled_and_safe_while_any_tensor_shares_it(wrap, monkeypatch):
    memory.release()
    monkeypatch.setattr(memory, "_KEPT_SECONDS", 30)  # so that nothing expires on a busy machine
    terms_of, x = wrap(lambda x: expand(x, BASIS)), tf.fill((80_000, 3), 2.0)
    shared = tf.reshape(terms_of(x), [-1])
    terms_of(x + 1)
    assert memory.empty((80_000, 19), np.float32)[-1, -1] == 27
    assert shared[-1] == 8
