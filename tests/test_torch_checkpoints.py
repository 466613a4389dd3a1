"""A torch layer's domain and statistics travel with its tensors, by every route."""

import copy
import gc
import tracemalloc

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import swa_utils
from torch.testing import assert_close

from polycore import Basis, Jacobi, Polynomial, Standardizer, domain_of
from polycore.adapters.torch import (
    PolynomialExpansion,
    PolynomialLinear,
    PolynomialNetwork,
    expand,
    lowering,
)
from tests import oracle
from tests.strategies import sample

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
X = torch.from_numpy([300, 1.01e5] + sample((40, 2)) * [20, 1e3]).float()


def model_of(domain, seed=0, **options):
    torch.manual_seed(seed)
    options = {"degree": 3, "family": "legendre", "domain": domain} | options
    return nn.Sequential(PolynomialLinear(2, 3, **options), nn.Tanh())


def trained():
    model = model_of(domain_of(X))
    model[0].update_standardization(X)
    return model


def by_torch_save(source, target, folder):
    torch.save(source.state_dict(), folder / "state")
    target.load_state_dict(torch.load(folder / "state"))


def by_safetensors(source, target, folder):
    safetensors.torch.save_model(source, folder / "state")
    safetensors.torch.load_model(target, folder / "state")


def by_accelerate(source, target, folder):
    accelerate.Accelerator(cpu=True).save_model(source, folder)
    accelerate.load_checkpoint_in_model(target, str(folder))


def by_distributed_checkpoint(source, target, folder):
    dcp.save(source.state_dict(), checkpoint_id=folder)
    dcp.load(target.state_dict(), checkpoint_id=folder)


def by_stripped_keys(source, target, folder):
    state = torch.compile(source).state_dict()
    target.load_state_dict({key.removeprefix("_orig_mod."): state[key] for key in state})


def by_averaging(source, target, folder):
    state = source.state_dict()
    target.load_state_dict({key: 0.999 * state[key] + 0.001 * state[key] for key in state})


ROUTES = {
    "torch.save": by_torch_save,
    "safetensors": by_safetensors,
    "accelerate": by_accelerate,
    "distributed": by_distributed_checkpoint,
    "stripped keys": by_stripped_keys,
    "averaged": by_averaging,
    "assigned": lambda a, b, _: b.load_state_dict(dict(a.state_dict()), assign=True),
    "not strict": lambda a, b, _: b.load_state_dict(dict(a.state_dict()), strict=False),
}


@pytest.mark.parametrize("domain", [None, domain_of(X[:5])], ids=["none", "another"])
@pytest.mark.parametrize("route", ROUTES)
def test_loading_restores_the_domain(route, domain, tmp_path):
    source, target = trained(), model_of(domain, seed=1)
    ROUTES[route](source, target, tmp_path)
    assert_close(target(X), source(X))
    np.testing.assert_allclose(target[0].basis.domain, domain_of(X), rtol=1e-15)
    for model in (source, target):
        model[0].update_standardization(X[:9] + 1)
    assert_close(target(X), source(X))


def test_loading_restores_that_there_was_no_domain():
    target = trained()
    target.load_state_dict(model_of(None).state_dict())
    assert target[0].basis == Basis(2, 3, family="legendre")


@pytest.mark.parametrize(
    "options",
    [
        {"family": "chebyshev"},
        {"family": Jacobi(0, 1)},
        {"degree": None, "terms": oracle.list_terms(2, 3)[::-1]},
    ],
    ids=["chebyshev", "jacobi", "reordered"],
)
@pytest.mark.parametrize("route", ROUTES)
def test_other_terms_are_refused(route, options, tmp_path):
    target = model_of(None, **options)
    with pytest.raises(
        (RuntimeError, ValueError, dcp.CheckpointException), match=r"other terms|terms_[0-9a-f]"
    ):
        ROUTES[route](trained(), target, tmp_path)


def test_other_terms_are_refused_in_a_functional_call():
    with pytest.raises(ValueError, match="other terms"):
        func.functional_call(model_of(None, family="hermite"), trained().state_dict(), X)


def test_the_same_terms_load_however_they_were_chosen():
    target = model_of(None, degree=None, terms=oracle.list_terms(2, 3))
    target.load_state_dict(trained().state_dict())
    assert torch.equal(target(X), trained()(X))


def test_a_cast_state_dict_keeps_its_domain_or_is_refused():
    source, far = model_of(domain_of(X)), (1.7e9, 1.7e9 + 1000)
    target = model_of(domain_of(X))
    target.load_state_dict({key: value.bfloat16() for key, value in source.state_dict().items()})
    assert torch.equal(target[0].domain, source[0].domain)
    target = model_of(None)
    target.load_state_dict({key: value.float() for key, value in source.state_dict().items()})
    assert_close(target(X), source(X))
    for model, dtype in ((source, torch.bfloat16), (model_of(far), torch.float32)):
        with pytest.raises(RuntimeError, match="domain was rounded"):
            target.load_state_dict(
                {key: each.to(dtype) for key, each in model.state_dict().items()}
            )


def test_an_averaged_model_with_its_buffers():
    source = trained()
    average = swa_utils.get_ema_multi_avg_fn(0.999)
    averaged = swa_utils.AveragedModel(source, multi_avg_fn=average, use_buffers=True)
    for _ in range(5):
        averaged.update_parameters(source)
    target = model_of(None)
    target.load_state_dict(averaged.module.state_dict())
    assert_close(target(X), source(X))


RECORDED = {
    "compile": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "compiled vmap": lambda model: torch.compile(
        torch.vmap(model), fullgraph=True, backend="aot_eager"
    ),
    "trace": lambda model: torch.jit.trace(model, X),
    "make_fx": lambda model: make_fx(model)(X),
    "symbolic trace": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (X,)).module(),
}


@pytest.mark.parametrize("how", RECORDED)
def test_a_graph_follows_a_domain_that_is_loaded_later(how):
    torch.compiler.reset()
    source, target = trained(), model_of(None, seed=1)
    graph = RECORDED[how](target)
    graph(X)
    target.load_state_dict(source.state_dict())
    assert_close(graph(X), source(X))


@pytest.mark.parametrize("rows", [5, 6000])
@pytest.mark.parametrize("shares_x", [True, False])
def test_each_member_of_an_ensemble_has_its_own_state(rows, shares_x, monkeypatch):
    members = [model_of((-1 - seed, 2), seed).double() for seed in range(3)]
    x = torch.from_numpy(sample((3, rows, 2)))
    for member, own in zip(members[1:], x, strict=False):
        member[0].update_standardization(own)
    x = x[0].expand_as(x) if shares_x else x
    if rows > 5:
        monkeypatch.setattr(lowering, "_lower", None)
    state, base = func.stack_module_state(members), copy.deepcopy(members[0]).to("meta")

    def call(state, x):
        return func.functional_call(base, state, x)

    arguments, axes = (state, x[0] if shares_x else x), (0, None if shares_x else 0)
    out = func.vmap(call, axes)(*arguments)
    expected = torch.stack([member(own) for member, own in zip(members, x, strict=True)])
    assert_close(out, expected)
    (out.square().sum() + expected.square().sum()).backward()
    gradients = torch.stack([member[0].weight.grad for member in members])
    assert_close(state[0]["0.weight"].grad, gradients)

    def loss(parameters, buffers, x):
        return call((parameters, buffers), x).square().sum()

    found = func.vmap(func.grad(loss), (0, *axes))(*state, arguments[1])
    assert_close(found["0.weight"], gradients)


def test_the_domain_can_be_differentiated():
    x, ends = torch.from_numpy(sample((4, 2))), torch.tensor([[-2.0, -1], [1, 3]]).double()
    assert torch.autograd.gradcheck(
        lambda ends: expand(x, Basis(2, 3), domain=ends),
        ends.requires_grad_(),
        check_forward_ad=True,
    )


def test_a_new_domain_for_each_batch_holds_no_memory():
    def held_after(starts):
        for start in starts:
            expand(X, Basis(2, 3, domain=(start, start + 1)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(range(2))
    tracemalloc.start()
    try:
        assert -held_after(range(2, 50)) + held_after(range(50, 550)) < 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("how", ["eager", "compile", "trace"])
def test_halves_that_cannot_resolve_the_domain_are_refused(how):
    torch.compiler.reset()
    layer, years = PolynomialExpansion(1, 2), torch.tensor([[2010.0]]).bfloat16()
    layer.load_state_dict(PolynomialExpansion(1, 2, domain=(2000, 2025)).state_dict())
    calls = {
        "eager": layer,
        "compile": torch.compile(layer, backend="eager"),
        "trace": lambda x: torch.jit.trace(layer, x),
    }
    for call in (calls[how], layer.update_standardization, lambda x: expand(x, layer.basis)):
        with pytest.raises(Exception, match=r"cannot tell apart.*Autocast"):
            call(years)


def test_compiled_code_follows_the_basis_and_the_standardizer_that_it_is_given():
    torch.compiler.reset()
    compiled, x = torch.compile(expand, fullgraph=True, backend="aot_eager"), X.double()
    standardizer = Standardizer(Basis(2, 2, domain=domain_of(X)))
    bases = Basis(2, 2), Basis(2, 2, family="hermite"), Basis(2, 2, domain=(0, 9)), standardizer
    for basis in bases:
        oracle.assert_close(compiled(x, basis), basis.expand(x.numpy()))
    for batch in (x[:9], x[9:]):
        standardizer.update(batch.numpy())
        oracle.assert_close(compiled(x, standardizer), standardizer.expand(x.numpy()))


def test_layers_from_a_standardizer():
    standardizer = Standardizer(Basis(2, 2, domain=domain_of(X))).update(X.numpy())
    linear = PolynomialLinear.from_basis(standardizer, 1, bias=False)
    network = PolynomialNetwork.from_basis(standardizer, nn.Identity())
    terms = torch.from_numpy(standardizer.expand(X.numpy()))
    assert_close(network(X), terms)
    assert_close(linear(X), terms @ linear.weight.T)
    assert linear.basis == standardizer.basis
    assert linear.count == 40
    with pytest.raises(ValueError, match="got both"):
        PolynomialExpansion(2, 2, degree=2)


@pytest.mark.parametrize("statistics", ["none", "updated", "by hand"])
def test_a_layer_becomes_a_polynomial_and_comes_back(statistics):
    layer = PolynomialLinear(2, 3, 3, family=Jacobi(1, 2), domain=domain_of(X))
    if statistics == "updated":
        layer.update_standardization(X)
    if statistics == "by hand":
        layer.means += 1
        layer.stds *= 2
    polynomial, out = layer.to_polynomial(), layer(X).detach()
    oracle.assert_close(polynomial(X.numpy()), out, "f")
    with torch.no_grad():
        layer.weight.zero_()
    assert torch.equal(PolynomialLinear.from_polynomial(polynomial)(X), out)


def test_a_polynomial_that_float32_would_spoil_is_refused():
    years = Polynomial(Basis(1, 2), [-4020.1, 1], 4040301, x_range=[[2000], [2020]])
    with pytest.raises(ValueError, match="float32"):
        PolynomialLinear.from_polynomial(years)
    layer = PolynomialLinear.from_polynomial(years, dtype=torch.float64)
    assert layer(torch.tensor([2000])).item() == pytest.approx(101)
