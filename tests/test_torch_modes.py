"""All that works on a layer of plain torch operations works on ours, with equal values."""

import copy
import io
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, functional, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from polycore import derivatives
from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear, context, lowering
from tests import oracle
from tests.processes import run_python
from tests.strategies import sample

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


TERMS, OPTIONS = oracle.list_terms(3, 3), {"degree": 3, "domain": (-1, 1.5)}


class Plain(nn.Module):
    """Term by term, with the same parameters."""

    def __init__(self, ours):
        super().__init__()
        self.means, self.stds = map(torch.tensor, oracle.statistics(sample((30, 3)), **OPTIONS))
        self.weight, self.bias = (copy.deepcopy(getattr(ours, n, None)) for n in ("weight", "bias"))

    def forward(self, x):
        columns, x = [], (x - 0.25) / 1.25
        for first, *rest in TERMS:
            columns.append(x[..., first])
            for column in rest:
                columns[-1] = columns[-1] * x[..., column]
        terms = (torch.stack(columns, -1) - self.means) / self.stds
        return terms if self.weight is None else nn.functional.linear(terms, self.weight, self.bias)


def make_layer(outputs):
    torch.manual_seed(0)
    layer = (
        PolynomialLinear(3, outputs, **OPTIONS) if outputs else PolynomialExpansion(3, **OPTIONS)
    )
    layer.double().update_standardization(sample((30, 3)))
    return layer


def points(*leading):
    return torch.from_numpy(sample((*(leading or (5,)), 3), seed=1))


def loss(layer):
    return lambda x: layer(x).sin().sum()


def gradients(layer, x, call=None):
    x.requires_grad_()
    return grad(loss(layer if call is None else call)(x), [x, *layer.parameters()])


def third_derivatives(layer, x):
    value, inputs = loss(layer)(x.requires_grad_()), [x, *layer.parameters()]
    for _ in range(3):
        found = grad(value, inputs, create_graph=True)
        value = sum(each.cos().sum() for each in found)
    return found


def dual_numbers(layer, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.requires_grad_(), x.detach().cos())
        results = layer(dual), grad(loss(layer)(dual), dual)[0]
        return [forward_ad.unpack_dual(each).tangent for each in results]


def dual_gradient_only(layer, x):
    out = layer(x.requires_grad_())
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(grad(out, x, forward_ad.make_dual(out, out.cos()))[0]).tangent


def vmapped_backward(layer, x):
    out = layer(x.requires_grad_())
    return func.vmap(lambda g: grad(out, x, g, retain_graph=True))(torch.stack([out, out.cos()]))


def per_sample_gradients(layer, x):
    def row_loss(parameters, row):
        return func.functional_call(layer, parameters, row).sin().sum()

    return func.vmap(func.grad(row_loss, (0, 1)), (None, 0))(dict(layer.named_parameters()), x)


def hook_calls(layer, x):
    calls = []
    x.requires_grad_().register_hook(calls.append)
    grad(loss(layer)(x), x, create_graph=True)
    return len(calls)


def in_inference_mode(layer, x):
    with torch.inference_mode():
        return layer(x.clone())


def compiled(layer, x):
    function = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    first = gradients(layer, x, function)
    with torch.compiler.set_stance("fail_on_recompile"):
        return first, gradients(layer, points(11), function)


def exported(layer, x, strict):
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(layer, (x,), dynamic_shapes=shapes, strict=strict)
    assert "ops.polycore" not in program.graph_module.code
    return program.module()(points(9))


def linearized(layer, x):
    """Whatever does not depend on the tangent becomes a constant, which must stay as it is."""
    out, linear = func.linearize(lambda x: layer(x).tanh(), x)
    return out, [linear(x.cos()) for _ in range(3)]


def called_twice(record):
    def mode(layer, x):
        graph = record(layer.requires_grad_(False), x)
        return graph(x), graph(x.cos()), graph(x)

    return mode


class Subclass(torch.Tensor):
    pass


MODES = {
    "backward": gradients,
    "leading axes": lambda layer, x: gradients(layer, points(2, 40)),
    "one row": lambda layer, x: gradients(layer, x[0]),
    "no rows": lambda layer, x: gradients(layer, x[:0]),
    "sum": lambda layer, x: grad(layer((x := points(70)).requires_grad_()).sum(), x),
    "parameters only": lambda layer, x: [grad(loss(layer)(x), p) for p in layer.parameters()],
    "negative view": lambda layer, x: layer(torch.complex(x, x).conj().imag),
    "third derivatives": third_derivatives,
    "forward AD": dual_numbers,
    "forward AD in backward only": dual_gradient_only,
    "vmap": lambda layer, x: func.vmap(layer, 1)(points(2, 4)),
    "vmap of backward": vmapped_backward,
    "jacrev": lambda layer, x: func.jacrev(layer.eval())(x),
    "jacfwd": lambda layer, x: func.jacfwd(layer)(x),
    "hessian": lambda layer, x: func.hessian(loss(layer))(x),
    "jacrev of jacfwd": lambda layer, x: func.jacrev(func.jacfwd(layer))(x[0]),
    "jacrev twice": lambda layer, x: func.jacrev(func.jacrev(layer))(x[0]),
    "vmap of jacfwd twice": lambda layer, x: func.vmap(func.jacfwd(func.jacfwd(layer)))(x),
    "per-sample gradients": per_sample_gradients,
    "vectorized jacobian": lambda layer, x: functional.jacobian(layer, x, vectorize=True),
    "vectorized forward jacobian": lambda layer, x: functional.jacobian(
        layer, x, vectorize=True, strategy="forward-mode"
    ),
    "vectorized hessian": lambda layer, x: functional.hessian(loss(layer), x, vectorize=True),
    "hooks": hook_calls,
    "in place": lambda layer, x: gradients(layer, x, lambda x: layer(x).mul_(2).relu_()),
    "checkpoint": lambda layer, x: gradients(
        layer, x, lambda x: checkpoint(layer, x, use_reentrant=False)
    ),
    "inference mode": in_inference_mode,
    "subclass": lambda layer, x: layer(x.as_subclass(Subclass)).as_subclass(torch.Tensor),
    "deepcopy": lambda layer, x: copy.deepcopy(layer)(x),
    "pickle": lambda layer, x: pickle.loads(pickle.dumps(layer))(x),
    "compile": compiled,
    "compiled transforms": lambda layer, x: torch.compile(
        func.vmap(func.jacrev(layer)), fullgraph=True, backend="aot_eager"
    )(x),
    "export": lambda layer, x: exported(layer, x, strict=False),
    "strict export": lambda layer, x: exported(layer, x, strict=True),
    "jit.trace": lambda layer, x: torch.jit.trace(layer, x)(points(9)),
    "make_fx": lambda layer, x: make_fx(lambda x: gradients(layer, x))(x)(x.cos()),
    "linearize": linearized,
    "linearize, frozen": lambda layer, x: linearized(layer.requires_grad_(False), x),
    "a trace, twice": called_twice(torch.jit.trace),
    "a graph, twice": called_twice(lambda layer, x: make_fx(layer)(x)),
    "a fake graph, twice": called_twice(
        lambda layer, x: make_fx(layer, tracing_mode="fake", _allow_non_fake_inputs=True)(x)
    ),
    "symbolic trace": lambda layer, x: torch.fx.symbolic_trace(layer)(x),
}


@pytest.mark.parametrize(
    ("outputs", "smallest"),
    [(0, 0), (2, 0), (20, 0), (0, 10**9), (2, 10**9)],
    ids=["expansion", "fused", "blocks", "small expansion", "small fused"],
)
@pytest.mark.parametrize("mode", MODES)
def test_equals_plain_operations(mode, outputs, smallest, monkeypatch):
    monkeypatch.setattr(derivatives, "SMALLEST_KERNEL_JOB", smallest)
    torch.compiler.reset()
    layer = make_layer(outputs)
    assert_close(
        MODES[mode](layer, points()), MODES[mode](Plain(layer), points()), rtol=1e-9, atol=1e-9
    )


@pytest.mark.parametrize("outputs", [0, 2])
def test_gradcheck(outputs):
    layer, x = make_layer(outputs), points(2).requires_grad_()
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True)


def test_hessian_at_zero_in_every_mix_of_modes():
    layer, x = PolynomialExpansion(2, 2), torch.tensor([0.0, 3.0])
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert outer(inner(lambda x: layer(x).sum()))(x).tolist() == [[2, 1], [1, 2]]


def test_inductor_runs_the_kernels():
    model = nn.Sequential(make_layer(0), nn.Tanh(), PolynomialLinear(19, 2, 2).double())
    function = torch.compile(model, fullgraph=True, dynamic=True)
    assert_close(gradients(model, points(), function), gradients(model, points()))
    with torch.profiler.profile() as profile:
        gradients(model, points(), function)
    assert {"polycore::expand", "polycore::gradients"} <= {event.name for event in profile.events()}


def test_the_operator_keeps_torchs_rules():
    layer = make_layer(2)
    for weight in (None, layer.weight):
        operands = points().requires_grad_(), weight, *[None] * 7
        arguments = layer.basis.text, 2, [], layer.domain, layer.means, layer.stds, *operands
        assert set(torch.library.opcheck(torch.ops.polycore.expand, arguments).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    model, path = (
        nn.Sequential(make_layer(2), PolynomialExpansion(2, 2)).float().eval(),
        tmp_path / "m",
    )
    batch = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(model, (points().float(),), path, input_names=["x"], dynamo=dynamo, **batch)
    x = points(9).float()
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    oracle.assert_close(out, model(x).detach(), np.float32)


def test_exported_models_run_without_polycore(tmp_path):
    layer, x = make_layer(0), points()
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    torch.jit.trace(layer, x).save(tmp_path / "layer.pt")
    torch.save((x.cos(), layer(x.cos())), tmp_path / "case")
    run_python(
        """
        import sys, pytest, torch
        sys.modules["polycore"] = None
        x, expected = torch.load("case")
        torch.testing.assert_close(torch.export.load("layer.pt2").module()(x), expected)
        torch.testing.assert_close(torch.jit.load("layer.pt")(x), expected)
        with pytest.raises(RuntimeError):
            torch.jit.load("layer.pt")(torch.ones(2, 4))
        """,
        cwd=tmp_path,
    )


def test_autocast_keeps_float32():
    layer = PolynomialExpansion(1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        for call in (layer, func.vmap(layer)):
            assert call(torch.tensor([[257.0]])).tolist() == [[257, 66049]]
            assert call(torch.tensor([[255.0]]).bfloat16()).tolist() == [[255, 65025]]
        for outputs in (2, 20):
            linear, x = make_layer(outputs).float(), points().float()
            inside = gradients(linear, x), func.vmap(linear)(x)
            with torch.autocast("cpu", enabled=False):
                assert_close(inside, (gradients(linear, x), linear(x)), rtol=1e-4, atol=1e-4)


def test_meta_device():
    with torch.device("meta"):
        layer = PolynomialLinear(3, 2, 3)
        assert layer(torch.empty(7, 3)).shape == (7, 2)
    assert layer.to_empty(device="cpu").stds.tolist() == [1] * 19
    layer.load_state_dict(make_layer(2).state_dict())
    assert_close(layer(points().float()), make_layer(2)(points()).float())
    assert layer.to("meta").means.is_meta


def test_plain_calls_run_the_kernels(monkeypatch):
    layer = make_layer(0)
    monkeypatch.setattr(lowering, "_lower", None)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        gradients(layer, x := points(), lambda x: layer(x).sum(0))
    assert [t.shape for t in saved] == [x.shape, (19,)]  # the second is the sine's


def test_private_names_still_answer():
    assert not context.is_transforming()
    assert not context.count_dispatch_modes()
    assert not context.is_legacy_batched(points())
    seen = []
    func.vmap(lambda x: seen.append(context.is_transforming()) or x)(points())
    func.jacfwd(func.jacrev(lambda x: seen.append(context._transforms()) or x))(points())
    make_fx(lambda x: seen.append(context.count_dispatch_modes()) or x)(points())
    torch._vmap_internals._vmap(lambda x: seen.append(context.is_legacy_batched(x)) or x)(points())
    assert seen == [True, {"Vmap", "Jvp", "Grad"}, True, True]


@pytest.mark.parametrize("name", ["is_transforming", "count_dispatch_modes", "is_legacy_batched"])
def test_results_stay_right_without_a_private_name(name, monkeypatch):
    layer = make_layer(2)
    monkeypatch.setattr(context, name, context._always)
    for mode in ("backward", "vmap of jacfwd twice", "vectorized jacobian", "make_fx"):
        assert_close(MODES[mode](layer, points()), MODES[mode](Plain(layer), points()))


def test_whole_model_through_torch_save():
    buffer, layer = io.BytesIO(), make_layer(2)
    torch.save(layer, buffer)
    buffer.seek(0)
    assert_close(torch.load(buffer, weights_only=False)(points()), layer(points()))
