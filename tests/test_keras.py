"""The layer as Keras's own behave, on whichever backend KERAS_BACKEND names."""

import json
import zipfile
from functools import partial

import h5py
import keras
import numpy as np
import polars as pl
import pytest
from keras import layers, ops

import polycore
from polycore.adapters.keras import PolynomialExpansion, backends
from polycore.arrays.spaces import HOST
from tests import oracle
from tests.oracle import assert_close
from tests.processes import ROOT
from tests.strategies import sample

X = sample((64, 3), np.float32)
BACKEND = keras.backend.backend()
HAS_FLOAT64 = BACKEND != "jax"  # by default
HUGE = np.float32([[1e5], [1e7], [1e9]])
SECONDS = 1.7e9 + np.arange(600.0)[:, None]


def model_of(layer, dtype=None, d=1):
    return keras.Sequential([keras.Input((d,), dtype=dtype), layer])


def standardized(x, **options):
    means, stds = oracle.statistics(x, **options)
    return (oracle.expand(x, **options) - means) / stds


def weights_for(x, degree):
    """The weights of a layer without a domain that was adapted to x."""
    means, stds = oracle.statistics(x, degree=degree)
    basis, *_, domain = model_of(PolynomialExpansion(degree)).get_weights()
    return [basis, means, stds, stds, np.array(float(len(x))), domain]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.expansion, self.head = PolynomialExpansion(2), layers.Dense(1)

    def call(self, x):
        return self.head(self.expansion(x))


def functional():
    x = keras.Input((3,))
    return keras.Model(x, layers.Dense(1)(PolynomialExpansion(2)(x)))


@pytest.mark.parametrize(
    "make",
    [lambda: keras.Sequential([PolynomialExpansion(2), layers.Dense(1)]), functional, Subclassed],
)
def test_models_train(make):
    model = make()
    model.compile(keras.optimizers.SGD(0.3), "mse")
    assert (
        model.fit(X, X[:, 0] * X[:, 1], batch_size=24, epochs=40, verbose=0).history["loss"][-1]
        < 1e-4
    )
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    assert "PolynomialExpansion" in "".join(lines)


def test_every_backend_follows_the_same_gradient_descent():
    scale, head = np.eye(3) + 0.1, sample((9, 1)) / 4
    means, stds = oracle.statistics(X, degree=2)
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(3, use_bias=False),
            PolynomialExpansion(2),
            layers.Dense(1, use_bias=False),
        ]
    )
    model.layers[1].adapt(X)
    model.layers[0].set_weights([scale])
    model.layers[2].set_weights([head])
    model.compile(keras.optimizers.SGD(0.02), "mse")
    losses = []
    for _ in range(5):
        terms = (oracle.expand(X @ scale, degree=2) - means) / stds
        error = terms @ head - X[:, :1]
        losses.append((error**2).mean())
        cotangent = 0.02 * 2 * error / len(X)
        scale = scale - X.T @ oracle.vjp(X @ scale, cotangent @ head.T / stds, degree=2)
        head = head - terms.T @ cotangent
    assert_close(
        model.fit(X, X[:, :1], batch_size=64, epochs=5, verbose=0).history["loss"], losses, "f"
    )


def test_masks_pass_through_sequences_of_unknown_length():
    x = keras.Input((None, 3))
    model = keras.Model(
        x, layers.GlobalAveragePooling1D()(PolynomialExpansion(2)(layers.Masking(9.0)(x)))
    )
    padded = np.concatenate([X[None, :5], np.full((1, 2, 3), 9, np.float32)], axis=1)
    assert_close(
        model.predict(padded, verbose=0)[0], oracle.expand(X[:5], degree=2).mean(axis=0), "f"
    )


@pytest.mark.parametrize(("policy", "value"), [("mixed_float16", 300), ("mixed_bfloat16", 257)])
def test_mixed_precision_keeps_float32(policy, value):
    model = keras.Sequential([keras.Input((1,)), PolynomialExpansion(2, dtype=policy)])
    assert model.outputs[0].dtype == "float32"
    assert model.predict(np.float32([[value]]), verbose=0).tolist() == [[value, value**2]]
    model = keras.Sequential(
        [
            layers.Dense(3, dtype=policy),
            PolynomialExpansion(2, dtype=policy),
            layers.Dense(1, dtype=policy),
        ]
    )
    model.compile(keras.optimizers.SGD(0.01), "mse")
    losses = model.fit(X, X[:, 0], epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_config_and_saving(tmp_path):
    options = {
        "terms": [(0,), (2, 1, 1)],
        "family": "legendre",
        "domain": (np.float32([-2, -3, -4]), 2),
    }
    layer = PolynomialExpansion(include_bias=np.True_, **options)
    layer.adapt(X[:10])
    assert not layer.trainable_weights
    config = json.loads(json.dumps(layer.get_config()))
    assert PolynomialExpansion.from_config(config).get_config() == config
    keras.Sequential([keras.Input((3,)), layer]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[0]
    loaded.adapt(iter([X[10:30], ops.convert_to_tensor(X[30:])]), reset=False)
    means, stds = oracle.statistics(X, include_bias=True, **options)
    expected = (oracle.expand(X, include_bias=True, **options) - means) / stds
    assert_close(ops.convert_to_numpy(loaded(X)), expected, "f")


def test_adapting_after_predicting_takes_effect():
    model = keras.Sequential([keras.Input((3,)), PolynomialExpansion(2)])
    model.predict(X, verbose=0)
    model.layers[0].adapt(X)
    assert_close(model.predict(X, verbose=0).std(axis=0), np.ones(9), "f")


def test_masked_entries_are_refused():
    with pytest.raises(ValueError, match="masked"):
        PolynomialExpansion(2)(np.ma.masked_equal([[1.0, 2.0]], 2))


def test_a_frame_with_dates_is_read_in_days():
    days = np.arange(100, 104)
    frame = pl.DataFrame({"when": days.astype("M8[D]").astype("M8[ms]"), "size": days / 4})
    layer, x = PolynomialExpansion(2), np.column_stack([days, days / 4])
    layer.adapt(frame)
    np.testing.assert_allclose(ops.convert_to_numpy(layer(frame)), standardized(x, degree=2), 1e-4)


def test_a_bad_first_batch_leaves_the_layer_unbuilt():
    layer = PolynomialExpansion(2)
    for data, message in [(X * np.nan, "NaN"), (iter([]), "no batches")]:
        with pytest.raises(ValueError, match=message):
            layer.adapt(data)
    assert not layer.built


def test_timestamps_are_standardized_or_refused():
    layer, x = PolynomialExpansion(2), np.float32([[1e7], [1e7 + 1], [1e7 + 2]])
    if not HAS_FLOAT64:
        with pytest.raises(ValueError, match="float32 cannot standardize"):
            layer.adapt(x)
        assert not layer.built
        x -= 1e7
    layer.adapt(x)
    means, stds = oracle.statistics(x, degree=2)
    assert_close(ops.convert_to_numpy(layer(x)), (oracle.expand(x, degree=2) - means) / stds, "f")


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_weights_that_are_set_get_their_precision(dtype):
    start = 0 if not HAS_FLOAT64 else 1_700_000_000 if dtype == "int32" else 1e6
    x = np.array([[start], [start + 2]], dtype)
    source, model = (
        keras.Sequential([keras.Input((1,), dtype=dtype), PolynomialExpansion(2)]) for _ in "ab"
    )
    source.layers[0].adapt(x)
    model.set_weights(source.get_weights())
    for out in (model.predict(x, verbose=0), ops.convert_to_numpy(model(x))):
        assert out.dtype == np.float32
        assert_close(out, [[-1, -1], [1, 1]], "f")


def test_a_parabola_in_years_is_learned():
    keras.utils.set_random_seed(0)
    years = np.arange(2000, 2026, dtype="float32")[:, None]
    y = (years - 2012) ** 2 / 100
    layer = PolynomialExpansion(2, family="legendre", domain=polycore.domain_of(years))
    model = keras.Sequential([keras.Input((1,)), layer, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(np.tile(years, (100, 1)), np.tile(y, (100, 1)), 26, shuffle=False, verbose=0)
    assert abs(model.predict(years, verbose=0) - y).max() < 1e-4


def test_a_sequential_does_not_round_the_input_to_a_half():
    model = keras.Sequential([PolynomialExpansion(1, dtype="mixed_bfloat16")])
    assert model.predict(np.float32([[2025]]), verbose=0).tolist() == [[2025]]


def test_a_domain_keeps_its_digits_when_compiled():
    model = model_of(PolynomialExpansion(1, domain=(2000.1, 2000.3)))
    model.compile(jit_compile=BACKEND != "torch")
    assert abs(model.predict(np.float32([[2000.25]]), verbose=0) - 0.5) < 1e-6


def write_weights(path, model, arrays):
    """A weights file for the model, whose layer's entries are replaced."""
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        group = file["layers/polynomial_expansion/vars"]
        for position, array in enumerate(arrays):
            del group[str(position)]
            group[str(position)] = array
    return path


def ways_in(model, tmp_path):
    path = tmp_path / "case.weights.h5"
    return {
        "layer": model.layers[0].set_weights,
        "model": model.set_weights,
        "file": lambda arrays: model.load_weights(write_weights(path, model, arrays)),
        "adapt": lambda _: model.layers[0].adapt(HUGE),
    }


def assert_refused(model, change, message):
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        change()
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("way", ["layer", "model", "file", "adapt"])
def test_statistics_that_arrive_after_compiling_are_served_or_refused(way, tmp_path):
    model = model_of(PolynomialExpansion(6))
    model.compile(jit_compile=BACKEND != "torch")
    model.predict(HUGE / 1e9, verbose=0)
    write, arrays = ways_in(model, tmp_path)[way], weights_for(HUGE, 6)
    if HAS_FLOAT64:
        write(arrays)
        assert_close(model.predict(HUGE, verbose=0), standardized(HUGE, degree=6), "f")
    else:
        assert_refused(model, lambda: write(arrays), "JAX_ENABLE_X64=1")


@pytest.mark.parametrize("way", ["layer", "model", "file"])
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, np.nan, "means holds nan"),
        (2, 0, "stds holds 0"),
        (4, -1, "count holds -1"),
        (5, 1, "domain is empty"),
    ],
)
def test_unsound_statistics_change_nothing(way, position, value, message, tmp_path):
    model, arrays = model_of(PolynomialExpansion(2)), weights_for(X[:, :1], 2)
    model.layers[0].adapt(X[:5, 1:2])
    arrays[position] = np.full_like(arrays[position], value)
    assert_refused(model, lambda: ways_in(model, tmp_path)[way](arrays), message)


def test_one_weight_is_checked_beside_the_others():
    model = model_of(PolynomialExpansion(1))
    model.layers[0].means.assign([2.0])
    model.layers[0].stds.assign([4.0])
    assert_refused(model, lambda: model.layers[0].stds.assign([0.0]), "stds holds 0")
    assert model.predict(np.float32([[10]]), verbose=0).tolist() == [[2]]
    model.layers[0].count.assign(7)
    assert model.layers[0].count.numpy() == 7


READINGS = sample((64, 2)) * [20, 1000] + [300.1, 101_000.1]


def named_model(layer):
    """Orbax finds weights by their names."""
    layer.name = "terms"
    model = keras.Sequential([keras.Input((2,)), layer, layers.Dense(1, name="head")], name="model")
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=BACKEND == "jax")
    return model


def by_file(name):
    def carry(source, folder):
        (source.save_weights if "weights" in name else source.save)(folder / name)
        return lambda model: model.load_weights(folder / name)

    return carry


def by_orbax(source, folder):
    saver = keras.callbacks.OrbaxCheckpoint(folder / "orbax", save_on_background=False)
    source.fit(READINGS, READINGS[:, 0], batch_size=64, callbacks=[saver], verbose=0)
    return lambda model: model.load_weights(folder / "orbax")


def by_the_backend(source, folder):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        path = tf.train.Checkpoint(layers=source.layers).write(str(folder / "checkpoint"))
        return lambda model: tf.train.Checkpoint(layers=model.layers).read(path).assert_consumed()
    return lambda model: model.set_state_tree(source.get_state_tree("numpy_array"))


def tensors_of(model):
    return [ops.convert_to_tensor(each.numpy(), each.dtype) for each in model.weights]


ROUTES = {
    "arrays": lambda source, _: lambda model: model.set_weights(source.get_weights()),
    "tensors": lambda source, _: lambda model: model.set_weights(tensors_of(source)),
    **{name: by_file(name) for name in ("model.keras", "model.weights.h5", "model.h5")},
    "orbax": by_orbax,
    "the backend's own": by_the_backend,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_checkpoint_carries_the_domain_and_refuses_other_terms(route, tmp_path):
    options = {"degree": 2, "family": polycore.Jacobi(1, 2), "domain": polycore.domain_of(READINGS)}
    source, x = named_model(PolynomialExpansion(**options)), np.float32(READINGS)
    source.layers[0].adapt(x)
    kernel, bias = source.layers[1].get_weights()
    load = ROUTES[route](source, tmp_path)
    for domain in (None, polycore.domain_of(x[:5])):
        model = named_model(PolynomialExpansion(**options | {"domain": domain}))
        model.predict(x, batch_size=64, verbose=0)  # so that a trace must follow
        load(model)
        assert model.layers[0].basis == polycore.Basis(2, **options)
        assert model.layers[0].get_config() == source.layers[0].get_config()
        predicted = model.predict(x, batch_size=64, verbose=0)
        assert_close(predicted, standardized(x, **options) @ kernel + bias, "f")
    reordered = oracle.list_terms(2, 2)[::-1]
    for other in ({"family": polycore.Jacobi(2, 1)}, {"terms": reordered}, {"degree": 3}):
        model = named_model(PolynomialExpansion(**options | other | {"domain": (0, 1)}))
        message = "other terms|shape" if "degree" in other else "other terms"  # Dense may be first
        assert_refused(model.layers[0], partial(load, model), message)


def test_weights_that_the_backend_writes_in_place_are_followed_or_refused():
    """torch's `load_state_dict` does so. The other backends have no such route."""
    source, model = (named_model(PolynomialExpansion(domain=each)) for each in [(0, 5), None])
    other, x = named_model(PolynomialExpansion(family="hermite")), np.float32(READINGS)

    def load(model):
        if BACKEND == "torch":
            return model.load_state_dict(source.state_dict())
        return model.set_weights(source.get_weights())

    load(model)
    assert model.layers[0].basis == source.layers[0].basis
    assert_close(model.predict(x, verbose=0), source.predict(x, verbose=0), "f")
    with pytest.raises(ValueError, match="other terms"):
        load(other)
        other(x)


def test_orbax_restores_a_layer_that_was_adapted_before_it_joined_a_model(tmp_path):
    layer = PolynomialExpansion(2, family=polycore.Laguerre(1), domain=(0, 2e5), name="terms")
    layer.adapt(READINGS)
    by_orbax(named_model(layer), tmp_path)
    loaded = keras.saving.load_model(tmp_path / "orbax").layers[0]
    assert loaded.basis == layer.basis
    for actual, expected in zip(loaded.get_weights(), layer.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_weights_can_be_averaged():
    layer = PolynomialExpansion.from_basis(polycore.Basis(2, 2, domain=(0.1, 0.7)))
    layer.set_weights([0.3 * each + 0.7 * each for each in layer.get_weights()])
    assert_close(layer.basis.domain, [[0.1] * 2, [0.7] * 2], "f")


OLD = ROOT / "tests" / "stored" / "2" / "keras"
OLD_X = np.float32([[a, b] for a in (0, 1, 2, 4) for b in (1, 2, 5)])
OLD_OPTIONS = {"terms": [(0,), (0, 1, 1)], "family": "legendre", "domain": (0, 5)}


def test_format_2_weights_load_with_the_domain_that_the_layer_has(tmp_path):
    def blank(**options):
        layer = PolynomialExpansion(**OLD_OPTIONS | options, name="terms")
        return keras.Sequential([keras.Input((2,)), layer], name="model")

    models = [keras.saving.load_model(OLD / "model.h5"), blank(), blank(), blank()]
    models[1].load_weights(OLD / "model.weights.h5")
    models[2].set_weights(models[0].get_weights())
    old = {
        name: getattr(models[0].layers[0], name) for name in ("count", "means", "spreads", "stds")
    }
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tf.train.Checkpoint(model=models[3]).read(str(OLD / "checkpoint")).expect_partial()
    else:
        models[3].set_state_tree({"non_trainable_variables": {"model": {"terms": old}}})
    for model in models:
        assert_close(model.predict(OLD_X, verbose=0), standardized(OLD_X, **OLD_OPTIONS), "f")
        assert model.layers[0].count.numpy() == 12
    other = blank(domain=(0, 6))
    assert_refused(other, lambda: other.load_weights(OLD / "model.weights.h5"), "Basis")


def test_from_basis():
    options = {"terms": [(0,), (1, 1, 2)], "family": "hermite", "domain": ([0, 1, 2], 3)}
    basis = polycore.Basis(3, **options)
    for given, expected in [
        (basis, oracle.expand(X, **options)),
        (polycore.Standardizer(basis).update(X), standardized(X, **options)),
    ]:
        layer = PolynomialExpansion.from_basis(given, lowered=True, name="terms")
        assert (layer.basis, layer.name, layer.lowered) == (basis, "terms", True)
        assert_close(model_of(layer, d=3).predict(X, verbose=0), expected, "f")
    assert layer.count.numpy() == len(X)


def test_a_domain_written_as_a_pair_for_each_input_is_refused():
    with pytest.raises(ValueError, match="ambiguous"):
        PolynomialExpansion(2, domain=[(280, 320), (1e5, 1.02e5)])


class Around(keras.Model):
    def __init__(self, layer, **options):
        super().__init__(**options)
        self.layer = layer

    def call(self, x):
        return self.layer(x)


@pytest.mark.parametrize("has_domain", [True, False])
@pytest.mark.parametrize("outer", [Around, layers.TimeDistributed])
def test_an_outer_layer_that_rounds_the_input_is_refused(outer, has_domain):
    years = np.linspace(2000, 2025, 30, dtype="float32").reshape(10, 3, 1)
    options = {"degree": 2, "domain": (2000, 2025) if has_domain else None}

    def predict(**keywords):
        layer = PolynomialExpansion(**options, dtype="mixed_bfloat16")
        if not has_domain:
            layer.adapt(years)
        return ops.convert_to_numpy(outer(layer, dtype="mixed_bfloat16", **keywords)(years))

    with pytest.raises(ValueError, match="autocast=False"):
        predict()
    expected = (oracle.expand if has_domain else standardized)(years.reshape(-1, 1), **options)
    np.testing.assert_allclose(predict(autocast=False).reshape(-1, 2), expected, atol=1e-4)


def test_a_far_domain_is_refused_by_a_model_that_is_already_compiled_for_halves():
    model, years = Around(PolynomialExpansion(2), dtype="mixed_bfloat16"), np.float32([[2012]])
    model.predict(years, verbose=0)
    with pytest.raises(ValueError, match="autocast=False"):
        model.set_weights(model_of(PolynomialExpansion(2, domain=(2000, 2025))).get_weights())
        model.predict(years, verbose=0)


def test_a_model_file_is_served_or_refused_on_loading(tmp_path):
    x, model = np.float32([[1e13], [2e13], [4e13]]), model_of(PolynomialExpansion(3))
    model.save(tmp_path / "blank.keras")
    weights = write_weights(tmp_path / "model.weights.h5", model, weights_for(x, 3))
    with (
        zipfile.ZipFile(tmp_path / "blank.keras") as blank,
        zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive,
    ):
        for name in blank.namelist():
            archive.writestr(name, weights.read_bytes() if "weights" in name else blank.read(name))
    if HAS_FLOAT64:
        loaded = keras.saving.load_model(path)
        assert_close(loaded.predict(x, verbose=0), standardized(x, degree=3), "f")
    else:
        with pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
            keras.saving.load_model(path)


@pytest.fixture
def keep_64_bits():
    """Does what the refusals advise; called with False, it undoes that."""

    def switch(on=True):
        keras.config.set_floatx("float64" if on else "float32")
        if "set_x64_mode" in backends.how_to_keep_64_bits():
            keras.config.set_x64_mode("explicit_x64" if on else "off")
        if BACKEND == "jax":
            import jax

            jax.config.update("jax_enable_x64", on)

    policy = keras.config.dtype_policy()
    yield switch
    switch(False)
    keras.config.set_dtype_policy(policy)


@pytest.mark.parametrize("x", [SECONDS, np.int64(SECONDS) + 1_700_000_000_000], ids=["s", "ms"])
def test_timestamps_that_keras_would_narrow_are_refused_with_a_remedy(x, keep_64_bits, tmp_path):
    def adapted():
        model = model_of(PolynomialExpansion(1), x.dtype.name)
        model.layers[0].adapt(x)
        return model

    is_narrowed = x.dtype != np.int64 or backends.dtype_of(ops.convert_to_tensor(x)) != "int64"
    if is_narrowed:
        with pytest.raises(ValueError, match="set_floatx"):
            adapted()
        keep_64_bits()
    model = adapted()
    assert_close(model.predict(x, verbose=0), standardized(x - x[0], degree=1), "f")
    model.save(tmp_path / "model.keras")
    keep_64_bits(False)
    if is_narrowed:
        with pytest.raises(ValueError, match=r"set_floatx|JAX_ENABLE_X64"):
            keras.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0)


def test_an_input_too_narrow_for_the_data_is_refused(keep_64_bits):
    keep_64_bits()
    model, message = model_of(PolynomialExpansion(1), "float32"), 'keras.Input dtype="float64"'
    assert_refused(model, lambda: model.layers[0].adapt(SECONDS), message)
    layer = PolynomialExpansion(1)
    layer.adapt(SECONDS)
    layer.set_weights(layer.get_weights())
    for use in (lambda: model_of(layer, "float32"), lambda: layer(np.float32(SECONDS))):
        with pytest.raises(ValueError, match=message):
            use()
    layer.set_weights(weights_for(X[:, :1], 1))
    predicted = model_of(layer, "float32").predict(X[:, :1], verbose=0)
    assert_close(predicted, standardized(X[:, :1], degree=1), "f")


def test_a_far_domain_refuses_an_input_that_keras_would_narrow(keep_64_bits):
    def predict(make):
        layer = PolynomialExpansion(1, domain=polycore.domain_of(SECONDS))
        return make(layer).predict(SECONDS, verbose=0)

    makers = [model_of, lambda layer: model_of(layer, "float64"), partial(Around, autocast=False)]
    for make in makers:
        with pytest.raises(ValueError, match="set_floatx"):
            predict(make)
    keep_64_bits()
    for make in makers:
        assert_close(predict(make)[:, 0], np.linspace(-1, 1, 600), "f")
    with pytest.raises(ValueError, match="autocast=False"):
        predict(partial(Around, dtype="float32"))


@pytest.mark.parametrize(
    "x",
    [
        SECONDS,
        np.int64(SECONDS) + 1_700_000_000_000,
        pl.DataFrame({"when": np.int64(SECONDS[:, 0] * 1000).astype("M8[ms]")}),
    ],
    ids=["s", "ms", "frame"],
)
def test_timestamps_given_to_the_layer_itself_are_served_or_refused(x):
    layer = PolynomialExpansion(1, domain=polycore.domain_of(x))
    if HAS_FLOAT64:
        assert_close(ops.convert_to_numpy(layer(x))[:, 0], np.linspace(-1, 1, 600), "f")
    else:
        with pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
            layer(x)


def test_long_integers_given_to_the_layer_itself_do_not_wrap():
    assert_close(ops.convert_to_numpy(PolynomialExpansion(1)(np.int64([[10**12]]))), [[1e12]], "f")


def test_q_norm_is_kept_in_the_config():
    layer = PolynomialExpansion.from_config(PolynomialExpansion(4, q_norm=0.5).get_config())
    assert_close(ops.convert_to_numpy(layer(X)), oracle.expand(X, degree=4, q_norm=0.5), "f")


def test_large_work_runs_the_kernels_in_fit(monkeypatch):
    ran, pull_back = [], HOST.kernels.pull_back
    monkeypatch.setattr(HOST.kernels, "pull_back", lambda *given: ran.append(pull_back(*given)))
    x = sample((5000, 3), np.float32)
    model = keras.Sequential([layers.Dense(3), PolynomialExpansion(3), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x[:, 0], batch_size=len(x), verbose=0)
    assert ran


def test_narrowing_is_judged_by_its_effect_on_the_terms():
    x = np.column_stack([sample((600, 1)) + 2000.1, SECONDS, np.full(600, 12345.678)])
    PolynomialExpansion(terms=[(0,), (0, 0, 0), (2,)]).adapt(x)
    for terms in ([(1,)], [(2, 2, 2)]):
        with pytest.raises(ValueError, match="Subtract an offset"):
            PolynomialExpansion(terms=terms).adapt(iter([x[:300], x[300:]]))


def test_a_device_without_float64(monkeypatch):
    """As Apple's GPU is. TensorFlow always has float64, if only on the CPU."""
    if BACKEND == "torch":
        monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
        assert backends.widest_float() == "float64"  # the CPU is in use
        with keras.device("meta"):
            assert backends.widest_float() == "float32"
        monkeypatch.setattr(backends, "widest_float", lambda: "float32")
    model = model_of(PolynomialExpansion(3), d=3)
    model.layers[0].adapt(X)
    assert_close(model.predict(X, verbose=0), standardized(X, degree=3), "f")
    assert model.layers[0].means.dtype == ("float64" if BACKEND == "tensorflow" else "float32")
    if BACKEND != "tensorflow":
        assert_refused(model, lambda: model.layers[0].adapt(X * 1e13), "no float64 here")
