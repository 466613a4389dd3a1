"""Derivatives of the torch layers, in every nesting and among other operations."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import functional, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.testing import assert_close

from polycore import derivatives
from polycore.adapters.torch import PolynomialLinear, context, lowering, routes
from polycore.adapters.torch.expansions import TensorExpansion
from polycore.arrays.spaces import HOST
from tests import oracle
from tests.strategies import sample
from tests.test_torch_modes import MODES, Plain, make_layer, points

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
CLOSE = {"rtol": 1e-9, "atol": 1e-9}


@pytest.fixture
def only_kernels(monkeypatch):
    """Even small jobs go to the kernels, and the lowered form fails."""
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", 0)
    monkeypatch.setattr(lowering, "_lower", None)


def backward(f):
    """A gradient by `autograd.grad`, which only other ones of its kind can differentiate."""

    def gradient(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        out = f(x).sin().sum() + 0 * x.sum()
        return grad(out, x, create_graph=True)[0]

    return gradient


TRANSFORMS = {
    "vmap": lambda f: lambda x: func.vmap(f)(torch.stack([x, x.cos()])),
    "grad": lambda f: func.grad(lambda x: f(x).sin().sum()),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.sin(),))[1],
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
}


def nested(names, f):
    for name in names:
        f = TRANSFORMS[name](f)
    return f


@pytest.mark.parametrize("innermost", TRANSFORMS)
@pytest.mark.parametrize("outputs", [0, 2], ids=["expansion", "linear"])
def test_every_nesting_to_depth_three(outputs, innermost, monkeypatch):
    layer, x = make_layer(outputs), points()[0]
    for depth in range(3):
        for outer in itertools.product(TRANSFORMS, repeat=depth):
            names = innermost, *outer
            expected = nested(names, Plain(layer))(x)
            with monkeypatch.context() as patch:
                patch.setattr(HOST.kernels, "expand", None)
                patch.setattr(HOST.kernels, "evaluate", None)
                assert_close(nested(names, layer)(x), expected, **CLOSE, msg=f"lowered {names}")
            with monkeypatch.context() as patch:
                patch.setattr(derivatives, "SMALLEST_KERNEL_JOB", 0)
                patch.setattr(lowering, "_lower", None)
                if outputs:  # it never holds the terms
                    patch.setattr(HOST.kernels, "expand", None)
                    patch.setattr(HOST.kernels, "pull_back", None)
                assert_close(nested(names, layer)(x), expected, **CLOSE, msg=f"kernels {names}")


@pytest.mark.parametrize("outputs", [0, 2])
@pytest.mark.parametrize(
    "mode",
    [
        "third derivatives",
        "forward AD",
        "forward AD in backward only",
        "vmap of backward",
        "per-sample gradients",
        "vectorized jacobian",
        "vectorized hessian",
    ],
)
def test_other_modes_run_the_kernels(mode, outputs, only_kernels):
    layer = make_layer(outputs)
    assert_close(MODES[mode](layer, points()), MODES[mode](Plain(layer), points()), **CLOSE)


@pytest.mark.parametrize("outer", TRANSFORMS)
def test_state_that_is_not_read_stays_on_the_kernels(outer, only_kernels, monkeypatch):
    """So it is on a GPU."""
    monkeypatch.setattr(TensorExpansion, "read", lambda self: self)
    layer, x = make_layer(2), points()[0]
    for inner in TRANSFORMS:
        assert_close(*(nested((inner, outer), f)(x) for f in (layer, Plain(layer))), **CLOSE)
    with torch.no_grad():
        assert_close(*(func.vjp(f, x)[1](x[:2]) for f in (layer, Plain(layer))), **CLOSE)


def test_the_rows_of_vmap_count_towards_the_size_of_a_job(monkeypatch):
    monkeypatch.setattr(lowering, "_lower", None)
    layer, x = make_layer(2), points(20_000)
    assert_close(func.vmap(func.jacrev(layer))(x), layer.jacobian(x))


@pytest.mark.parametrize("smallest", [0, 200, 10**9])
def test_ensembles_and_derivatives_by_the_weights(smallest, monkeypatch):
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", smallest)
    layer, x, weights = make_layer(2), points(4, 5), torch.from_numpy(sample((4, 2, 19)))

    def results(model):
        buffers = dict(model.named_buffers())

        def loss(weight, buffers, x):
            def call(x):
                return func.functional_call(model, ({"weight": weight}, buffers), x)

            return func.vmap(func.jacfwd(call))(x).sin().sum() + call(x).sin().sum()

        gradient = func.grad(loss, (0, 2))
        return [
            func.vmap(gradient, (0, None, 0))(weights, buffers, x),
            func.vmap(gradient, (0, None, None))(weights, buffers, x[0]),
            func.hessian(loss)(weights[0], buffers, x[0]),
        ]

    assert_close(results(layer), results(Plain(layer)), **CLOSE)


def test_orders_beyond_the_kernels_stay_right(monkeypatch):
    monkeypatch.setattr(routes, "MOST_DIRECTIONS", 1)
    layer = make_layer(2)
    results = (MODES["third derivatives"](each, points()) for each in (layer, Plain(layer)))
    assert_close(*results, **CLOSE)


def test_functionalize(monkeypatch):
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", 0)
    layer = make_layer(2)
    assert_close(func.functionalize(func.jacrev(layer))(points()), func.jacrev(layer)(points()))


def test_a_gradient_by_x_spends_nothing_on_the_weights(monkeypatch):
    layer, x, calls = make_layer(2), points().requires_grad_(), []
    kernel = HOST.kernels.evaluate_gradients

    def spy(*operands):
        calls.append([each is not None for each in operands[-2:]])
        kernel(*operands)

    monkeypatch.setattr(HOST.kernels, "evaluate_gradients", spy)
    grad(layer(x).sum(), x, create_graph=True)
    grad(layer(x).sum(), layer.weight)
    layer(x).sum().backward()
    assert calls == [[True, False], [False, True], [True, True]]


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("is_transforming", lambda: False),
        ("is_legacy_batched", lambda tensor: False),
        ("is_zero_tensor", lambda tensor: False),
        ("_will_execute", lambda node: False),
        ("is_wrapped", lambda tensor: False),
        ("_interpreters", None),
        ("_interpreters", lambda: None),
        ("_set_forward_mode", None),
        ("_set_forward_mode", lambda mode: torch.enable_grad()),
    ],
)
def test_a_private_name_that_stops_working_gives_no_wrong_value(name, broken, monkeypatch):
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", 0)
    monkeypatch.setattr(context, name, broken)
    layer = make_layer(2)
    for mode in (
        *map(MODES.get, ("backward", "vmap of jacfwd twice", "vectorized jacobian")),
        lambda layer, x: backward(lambda x: layer(x).sgn())(x),
    ):
        expected = mode(Plain(layer), points())
        try:
            actual = mode(layer, points())
        except (RuntimeError, ValueError, BufferError):
            continue
        assert_close(actual, expected, **CLOSE)


@pytest.mark.parametrize("outputs", [1, 3, 20])
@pytest.mark.parametrize("how", ["kernels", "lowered", "compiled", "exported"])
def test_the_derivative_methods(how, outputs):
    options = {"degree": 4, "family": "legendre", "domain": (-2, 3), "max_interaction": 2}
    rest = {name: value for name, value in options.items() if name != "degree"}
    layer, x = PolynomialLinear(3, outputs, 4, dtype=torch.float64, **rest), points(2, 3)
    layer.update_standardization(sample((30, 3)))
    weight = layer.weight.detach().numpy() / oracle.statistics(sample((30, 3)), **options)[1]

    class Methods(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            own = self.layer
            return own.derivative(x, (2, 0, 0)), own.laplacian(x), own.jacobian(x), own.hessian(x)

    torch.compiler.reset()
    call = {
        "kernels": Methods,
        "lowered": lambda: func.vmap(Methods()),
        "compiled": lambda: torch.compile(Methods(), fullgraph=True, backend="aot_eager"),
        "exported": lambda: torch.export.export(Methods(), (x,)).module(),
    }[how]()
    expected = [
        oracle.derivative(x, (2, 0, 0), **options) @ weight.T,
        oracle.laplacian(x, **options) @ weight.T,
        np.einsum("...pi,kp->...ki", oracle.jacobian(x, **options), weight),
        np.einsum("...pij,kp->...kij", oracle.hessian(x, **options), weight),
    ]
    assert_close(list(call(x)), [torch.from_numpy(each) for each in expected], **CLOSE)
    assert torch.equal(layer.derivative(x, ()), layer(x))


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("method", ["laplacian", "jacobian", "hessian"])
def test_the_derivative_methods_are_differentiable(method, outputs, only_kernels):
    torch.manual_seed(0)
    layer = PolynomialLinear(2, outputs, 4, dtype=torch.float64)
    layer.forward = getattr(layer, method)

    def call(x, weight):
        return func.functional_call(layer, {"weight": weight}, x)

    inputs = points(2)[:, :2].clone().requires_grad_(), layer.weight.detach().requires_grad_()
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(
        call, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )


def test_the_derivative_methods_follow_a_weight_that_a_hook_makes():
    layer, x = make_layer(2), points()
    prune.l1_unstructured(layer, "weight", 0.5)
    with torch.no_grad():
        layer.weight_orig *= 3
    assert_close(layer.jacobian(x), func.vmap(func.jacrev(layer))(x), **CLOSE)


def in_place(t):
    return t.clone().mul_(0.5).clamp_(max=1)


OPERATIONS = [
    torch.abs,
    torch.sign,
    torch.sgn,
    torch.tanh,
    torch.Tensor.detach,
    in_place,
    lambda t: t.clamp(-0.5, 0.7),
    lambda t: torch.where(t > 0.1, t, -t * t),
    lambda t: t / (1 + t.square().sum(-1, keepdim=True)).sqrt(),
    lambda t: t - t.norm(1, dim=0) / 9,
    lambda t: t[[0, 0, 2]],
    lambda t: t.flip(-1),
    lambda t: t[..., :1].expand_as(t),
    lambda t: t[:1].expand_as(t),
    lambda t: t.T.contiguous().T,
    lambda t: t * t.detach(),
    lambda t: -t.sum(0, keepdim=True).expand_as(t) / 3,
]


@pytest.mark.parametrize("outputs", [0, 2, 20])
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_equal_those_on_a_plain_layer(seed, outputs, monkeypatch):
    layer, x = make_layer(outputs), (points(3) + 0.01).requires_grad_()
    draws = random.Random(seed)
    for _ in range(40):
        before, after = (draws.choices(OPERATIONS, k=draws.randint(0, 2)) for _ in "ab")
        depth, smallest = draws.randint(0, 3), draws.choice([0, 0, 10**9])
        modes = [TRANSFORMS[name] for name in draws.choices(["grad", "jvp", "jacfwd"], k=depth)]
        split = draws.randint(0, depth)
        modes[split:] = [backward] * (depth - split)
        monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", smallest)

        def run(model, before=before, after=after, modes=modes):
            def program(t):
                for step in (*before, model, *after):
                    t = step(t)
                return t

            for mode in modes:
                program = mode(program)
            # An ordinary backward pass comes last, as in training.
            out, leaves = program(x), [x, *model.parameters()]
            if not out.requires_grad:
                return out, *map(torch.zeros_like, leaves)
            return out, *grad(out.abs().sum(), leaves, materialize_grads=True)

        assert_close(run(layer), run(Plain(layer)), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("outputs", [0, 2])
def test_whatever_a_backward_pass_is_handed(outputs):
    layer, x = make_layer(outputs), points().requires_grad_()

    def gradients(model, is_sparse):
        out = model(x)
        rows = torch.nn.functional.embedding(torch.tensor([1, 1, 3]), out, sparse=is_sparse)
        negative_view = torch.complex(out, out).detach().conj().imag
        return [
            grad(out.sgn().sum(), x, retain_graph=True),  # a tensor of zeros with no memory
            grad(rows.sum(), x, retain_graph=True),
            grad(out, x, negative_view),
            functional.hessian(lambda x: model(x).abs().sum(), x),
        ]

    assert_close(gradients(layer, True), gradients(Plain(layer), False))


@pytest.mark.parametrize("freed", ["x", "weight", "means"])
def test_a_tensor_whose_storage_was_freed_is_refused(freed):
    layer, x = make_layer(2), points().clone()[1:]
    (x if freed == "x" else getattr(layer, freed)).untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises(ValueError, match="no memory"):
        layer(x)


def test_a_traced_graph_checks_what_it_is_given():
    layer = make_layer(2)
    graph = make_fx(layer)(points())
    for x, message in [
        (points()[:, :2], "3 features"),
        (points().float(), "dtype"),
        (points().short(), "expected floats"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            graph(x)


@pytest.mark.parametrize("outputs", [0, 2])
def test_an_eager_graph_is_differentiated_inside_a_compiled_function(outputs):
    torch.compiler.reset()
    layer, x = make_layer(outputs), points().requires_grad_()
    torch.compile(lambda loss: loss.backward(), backend="aot_eager")(layer(x).sin().sum())
    assert_close(x.grad, grad(Plain(layer)(x).sin().sum(), x)[0])
