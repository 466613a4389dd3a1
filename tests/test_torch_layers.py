"""The torch layers as modules: state, casts, networks and nnbma's files."""

import copy

import nnbma
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from polycore import Basis
from polycore.adapters.torch import (
    FullyConnected,
    PolynomialExpansion,
    PolynomialLinear,
    PolynomialNetwork,
    expand,
)
from tests import oracle
from tests.strategies import sample


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.from_numpy(sample((40, 3))).float()


def test_sizes_and_no_parameters():
    layer = PolynomialExpansion(3, 2)
    assert PolynomialExpansion.expanded_features(2, 3) == layer.n_expanded_features == 9
    assert not list(layer.parameters())
    assert layer(torch.tensor([2, 3, 5])).dtype == torch.float32
    layer.update_standardization(large := 1_700_000_000 + torch.tensor([[0] * 3, [2] * 3]))
    assert_close(layer(large)[:, 0], torch.tensor([-1.0, 1.0]))


def test_updates_go_on_after_a_state_dict_round_trip(x):
    first, second, whole = (PolynomialExpansion(3, 2) for _ in range(3))
    first.update_standardization(x[:1].numpy())
    second.load_state_dict(first.state_dict())
    second.update_standardization(x[1:].reshape(3, 13, 3).requires_grad_())
    whole.update_standardization(x)
    assert_close(second.state_dict(), whole.state_dict())
    assert second.count == 40


@pytest.mark.parametrize(
    "cast", [nn.Module.half, nn.Module.float, lambda m: m.type(torch.bfloat16)]
)
def test_casts_leave_the_statistics_alone(cast, x):
    layer = PolynomialLinear(3, 2, 2)
    layer.update_standardization(x + 1000)
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    assert_close(dict(cast(layer).named_buffers()), before, rtol=0, atol=0)
    assert layer(x.to(layer.weight.dtype)).dtype == layer.weight.dtype


def test_statistics_written_by_hand_are_used(x):
    layer = PolynomialExpansion(3, 2)
    raw = layer(x)
    layer.means.data += 1
    assert_close(layer(x), raw - 1)
    layer.stds = torch.full((9,), 2.0)
    assert_close(layer(x), (raw - 1) / 2)
    layer.stds = torch.ones(4, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"stds has shape \(4,\)"):
        layer(x)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_update_does_not_reach_a_pending_backward_pass(x, create_graph):
    layer = PolynomialExpansion(3, 2)
    out = layer(x.requires_grad_())
    layer.update_standardization(x)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=create_graph)
    oracle.assert_close(gradient.detach(), oracle.jacobian(x.detach(), degree=2).sum(axis=1), "f")


def test_updating_in_inference_mode_does_not_stop_training(x):
    layer = PolynomialExpansion(3, 2)
    with torch.inference_mode():
        layer.update_standardization(x)
    assert torch.autograd.gradgradcheck(layer, x[:2].double().requires_grad_())


def test_statistics_can_be_differentiated_even_while_off(x):
    layer = PolynomialExpansion(3, 2)

    def total(means):
        return torch.func.functional_call(layer, {"means": means}, x).sum()

    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert transform(total)(layer.means).tolist() == [-40] * 9


def test_the_input_stays_resizable(x):
    x = x.clone()
    PolynomialExpansion(3, 2)(x)
    assert x.resize_(1000).shape == (1000,)


def test_shared_memory():
    assert PolynomialExpansion(3, 2).share_memory().means.is_shared()


@pytest.mark.parametrize("has_mask", [True, False])
def test_nnbma_layer_loads_and_updates_go_on(x, has_mask):
    theirs, ours, whole = (
        nnbma.layers.PolynomialExpansion(3, 3),
        *(PolynomialExpansion(3, 3) for _ in "ab"),
    )
    theirs.update_standardization(x[:20])
    ours.load_state_dict({k: v for k, v in theirs.state_dict().items() if has_mask or k != "_mask"})
    assert_close(ours(x), theirs(x))
    ours.update_standardization(x[20:])
    whole.update_standardization(x)
    assert_close(ours(x), whole(x))


@pytest.mark.parametrize("batch_norm", [False, True])
def test_nnbma_network_loads(x, batch_norm):
    theirs, ours = (
        network(3, 2, connected([9, 8, 8, 2], nn.ELU(), batch_norm))
        for network, connected in [
            (nnbma.networks.PolynomialNetwork, nnbma.networks.FullyConnected),
            (PolynomialNetwork, FullyConnected),
        ]
    )
    theirs.update_standardization(x)
    theirs(x)  # moves batch norm's statistics
    ours.load_state_dict(theirs.state_dict())
    theirs.eval()
    assert_close(ours.eval()(x), theirs(x))
    assert_close(ours(x[0]), theirs(x[0]))
    assert_close(ours(x.reshape(4, 10, 3)), ours(x).reshape(4, 10, 2))


def test_network_forwards_updates_and_trains(x):
    network = PolynomialNetwork(3, 2, nn.Linear(9, 1))
    network.update_standardization(x + 5)
    network.update_standardization(x, reset=True)
    assert network.poly.count == 40
    optimizer = torch.optim.SGD(network.parameters(), 0.2)
    for _ in range(400):
        optimizer.zero_grad()
        error = (network(x)[:, 0] - x[:, 0] * x[:, 1]).square().mean()
        error.backward()
        optimizer.step()
    assert error < 1e-8
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), network(x))


def test_errors_name_the_cause(x):
    for subnetwork in (
        nn.Linear(8, 1),
        FullyConnected([8, 1], nn.ELU()),
        nn.Sequential(nn.Linear(8, 1)),
    ):
        with pytest.raises(ValueError, match="9 features, but the subnetwork takes 8"):
            PolynomialNetwork(3, 2, subnetwork)
    with pytest.raises(RuntimeError, match="gives the subnetwork 9 features"):
        PolynomialNetwork(3, 2, nn.Sequential(nn.Tanh(), nn.Linear(8, 1)))(x)
    with pytest.raises(TypeError, match=r"expected a torch\.Tensor"):
        PolynomialExpansion(3, 2)(x.numpy())
    with pytest.raises(TypeError, match="dense"):
        PolynomialExpansion(3, 2)(x.to_sparse())
    with pytest.raises(TypeError, match=r"float64, expected the weight's, torch\.float32"):
        PolynomialLinear(3, 1, 2)(x.double())
    with pytest.raises(TypeError, match=r"nn\.ELU\(\)"):
        FullyConnected([3, 1], nn.ELU)
    with pytest.raises(MemoryError, match="PiB"):
        PolynomialExpansion(100, 3)(torch.ones(100).expand(10**10, 100))


@pytest.mark.parametrize("outputs", [1, 8, 40])
def test_polynomial_linear_on_many_tiles(outputs):
    torch.manual_seed(0)
    options = {
        "family": "legendre",
        "domain": (-2, 2),
        "max_interaction": 2,
        "dtype": torch.float64,
    }
    fused, layer = (
        PolynomialLinear(12, outputs, 3, **options),
        PolynomialExpansion(12, 3, **options),
    )
    x = torch.from_numpy(sample((10_001, 12))).requires_grad_()
    results = [
        (out, torch.autograd.grad(out.sin().sum(), [x, *fused.parameters()]))
        for out in (fused(x), nn.functional.linear(layer(x), fused.weight, fused.bias))
    ]
    assert_close(*results)


@pytest.mark.parametrize("rows", [3, 60_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_float32_rounded_once(dtype, rows):
    layer, results = PolynomialExpansion(3, 3), []
    x, g = (torch.from_numpy(sample((rows, k), seed=k)).to(dtype) for k in (3, 19))
    for kind in (dtype, torch.float32):
        given = x.to(kind, copy=True).requires_grad_()
        out = layer(given).neg_()
        assert out.dtype == kind
        results.append(
            [each.to(dtype) for each in (out, *torch.autograd.grad(out, given, g.to(kind)))]
        )
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    "how", ["in place", "assigned", "into a strided one", "into a float32 one"]
)
def test_statistics_written_by_hand_get_their_precision(how):
    x, (source, layer) = 1e6 + torch.arange(3.0)[:, None], [PolynomialExpansion(1, 2) for _ in "ab"]
    source.update_standardization(x)
    if how.startswith("into"):
        layer.means = torch.zeros(4).double()[::2] if "strided" in how else torch.zeros(2)
    if how == "assigned":
        layer.means, layer.stds = source.means.clone(), source.stds.clone()
        assert_close(torch.export.export(layer, (x,)).module()(x), source(x))
    else:
        layer.means.copy_(source.means), layer.stds.copy_(source.stds)
    for call in (layer, torch.vmap(layer)):
        assert_close(call(x), source(x))


FROZEN = {
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
    "trace": torch.jit.trace,
    "compiled vmap": lambda layer, x: torch.compile(
        torch.vmap(layer), fullgraph=True, backend="aot_eager"
    ),
    "eager": lambda layer, x: layer,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("how", FROZEN)
def test_an_averaged_model_gets_the_precision_of_its_statistics(how, dtype):
    start = 10**6 if dtype.is_floating_point else 1_700_000_000
    layer, x = PolynomialExpansion(1, 2), (start + torch.tensor([[0], [2]])).to(dtype)
    averaged = torch.optim.swa_utils.AveragedModel(layer)
    layer.update_standardization(x)
    averaged.update_parameters(layer)  # which copies into the buffers
    torch.compiler.reset()
    assert_close(FROZEN[how](averaged.module, x)(x), torch.tensor([[-1.0, -1], [1, 1]]))


def test_each_member_of_an_ensemble_gets_its_precision():
    layers, x = [PolynomialExpansion(1, 2) for _ in "ab"], 1e6 + torch.tensor([[0.0], [2]])
    layers[1].update_standardization(x)
    _, buffers = torch.func.stack_module_state(layers)
    out = torch.vmap(lambda own: torch.func.functional_call(layers[0], own, x))(buffers)
    assert_close(out[1], torch.tensor([[-1.0, -1], [1, 1]]))


def test_a_layer_can_be_built_and_moved_with_fake_tensors():
    with FakeTensorMode():
        assert PolynomialExpansion(3, 2).double()(torch.ones(5, 3)).shape == (5, 9)


RECORDED = {
    "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "compiled vmap": FROZEN["compiled vmap"],
    "trace": torch.jit.trace,
    "make_fx": lambda layer, x: make_fx(layer)(x),
    "make_fx of vmap": lambda layer, x: make_fx(torch.vmap(layer))(x),
}


@pytest.mark.parametrize("how", RECORDED)
def test_a_graph_follows_statistics_that_are_written_later(how):
    torch.compiler.reset()
    x, (layer, source) = (
        torch.tensor([[1e5], [1e7], [1e9]]),
        [PolynomialExpansion(1, 6) for _ in "ab"],
    )
    graph = RECORDED[how](layer, x)
    graph(x)
    source.update_standardization(x)
    layer.means.data.copy_(source.means), layer.stds.data.copy_(source.stds)
    means, stds = oracle.statistics(x, degree=6)
    with torch.compiler.set_stance("fail_on_recompile"):
        oracle.assert_close(graph(x), (oracle.expand(x, degree=6) - means) / stds, "f")


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_float32_where_it_can_and_never_outlives_it(strict, x):
    layer = PolynomialExpansion(3, 2)
    layer.update_standardization(x + 20)
    program = torch.export.export(layer, (x,), strict=strict)
    computed = [node.meta.get("val") for node in program.graph.nodes if "mul" in node.name]
    assert {value.dtype for value in computed} == {torch.float32}
    module = program.module()
    assert_close(module(x + 20), layer(x + 20), atol=1e-4, rtol=0)
    layer.update_standardization(x + 1e5, reset=True)
    module.load_state_dict(layer.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="export again"):
        module(x)


def test_long_integers_keep_their_digits_through_a_domain():
    layer = PolynomialExpansion(1, 1, domain=(1_700_000_000, 1_700_000_004))
    assert layer(1_700_000_000 + torch.tensor([[1], [3]])).tolist() == [[-0.5], [0.5]]


def test_statistics_that_were_cast_behind_the_layers_back_are_refused(x):
    layer = PolynomialExpansion(3, 2)
    for buffer in layer.buffers():  # as FSDP's buffer_dtype does
        buffer.data = buffer.bfloat16()
    for call in (layer, torch.vmap(layer), layer.update_standardization):
        with pytest.raises(TypeError, match="buffer_dtype"):
            call(x)


def test_every_module_starts_from_the_meta_device_as_fsdp_starts_it(x):
    with torch.device("meta"):
        network = PolynomialNetwork(3, 2, PolynomialLinear(9, 1, 2))
    for module in network.children():
        module.to_empty(device="cpu", recurse=False).reset_parameters()
    assert network(x).isfinite().all()


def updated(layer, x):
    layer.update_standardization(x)
    return layer


DAMAGE = {
    "size mismatch for means": lambda state: state.update({"poly.means": torch.zeros(3)}),
    "stds holds 0": lambda state: state["poly.stds"].zero_(),
    "means holds nan": lambda state: state["poly.means"].fill_(torch.nan),
    "missing domain": lambda state: state.pop("poly.domain"),
    "domain is empty": lambda state: state["poly.domain"].zero_(),
    "missing spreads": lambda state: state.pop("poly.spreads"),
    "rounded to torch.float16": lambda state: state.update({k: v.half() for k, v in state.items()}),
    "Unexpected key": lambda state: state.update(other=torch.ones(1)),
    "Missing key": lambda state: state.pop("subnetwork.bias"),
    "size mismatch for weight": lambda state: state.update({"subnetwork.weight": torch.ones(2)}),
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_refused_state_dict_changes_nothing(message, assign, x):
    source, network = (PolynomialNetwork(3, 2, PolynomialLinear(9, 1, 1)) for _ in "ab")
    state, before = updated(source, x).state_dict(), copy.deepcopy(network.state_dict())
    parameters = list(network.parameters())
    DAMAGE[message](state)
    with pytest.raises(RuntimeError, match=message):
        network.load_state_dict(state, assign=assign)
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(network.parameters(), parameters, strict=True))


def test_an_nnbma_subnetwork_keeps_its_gradients(x):
    subnetwork = nnbma.networks.DenselyConnected(19, 3, 4, 0.5, nn.GELU())
    network = PolynomialNetwork(3, 3, subnetwork).eval()
    expected = torch.func.jacfwd(lambda x: subnetwork.forward(network.poly(x)))(x[0])
    assert expected.abs().min() > 0
    assert_close(torch.func.jacrev(network)(x[0]), expected)
    assert network(x).requires_grad


def test_output_features():
    for subnetwork, size in [
        (FullyConnected([9, 4], nn.ELU()), 4),
        (nn.Sequential(nn.Linear(9, 5), nn.Linear(5, 2), nn.Dropout()), 2),
        (nn.Tanh(), None),
    ]:
        assert PolynomialNetwork(3, 2, subnetwork).output_features == size


def test_nnbma_networks_work_whole_on_our_layer(x, tmp_path, monkeypatch):
    def make():
        subnetwork = nnbma.networks.FullyConnected([9, 8, 2], nn.ELU(), outputs_names=["a", "b"])
        network = nnbma.networks.PolynomialNetwork(3, 2, subnetwork, outputs_names=["a", "b"])
        return updated(network, x.numpy())

    old = make()
    old.save("old", str(tmp_path))
    monkeypatch.setattr(
        nnbma.networks.polynomial_network, "PolynomialExpansion", PolynomialExpansion
    )
    new = make()
    new.save("new", str(tmp_path))
    for name, original in (("old", old), ("new", new)):
        loaded = nnbma.networks.NeuralNetwork.load(name, str(tmp_path))
        assert isinstance(loaded.poly, PolynomialExpansion)
        assert_close(loaded.copy().evaluate(x.numpy()), original(x.numpy()))
        loaded.restrict_to_output_subset(["b"])
        assert_close(loaded(x), original(x)[:, 1:])


def test_the_function_takes_statistics_of_any_float_type(x):
    basis, means, stds = Basis(3, 2), torch.ones(9), torch.full((9,), 2.0)
    assert_close(expand(x, basis, statistics=(means, stds)), (expand(x, basis) - 1) / 2)
    compiled = torch.compile(lambda x: expand(x, basis), fullgraph=True, backend="aot_eager")
    oracle.assert_close(compiled(x), oracle.expand(x, degree=2), "f")


def test_a_layer_can_be_built_and_moved_inside_a_transform(x):
    gradient = torch.func.grad(lambda x: PolynomialExpansion(3, 2).to(x.device)(x).sum())(x)
    oracle.assert_close(gradient, oracle.jacobian(x, degree=2).sum(axis=1), "f")
