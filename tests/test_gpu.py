"""Streams, graphs, devices and huge indices: what the emulator cannot show."""

import copy
import gc
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from polycore import Basis, Jacobi, Standardizer
from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear, cuda, interop
from tests import oracle
from tests.strategies import sample

pytestmark = pytest.mark.gpu


def random(*shape, dtype=torch.float32, seed=0):
    return torch.from_numpy(sample(shape, seed=seed) / 1.2).to("cuda", dtype)


def step(layer, x):
    """The output, and the gradients of a fixed function of it."""
    x = x.detach().requires_grad_()
    out = layer(x)
    weights = (torch.arange(out.shape[-1], device=out.device) % 7 - 3).to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], weights.expand_as(out))


def assert_same_as_cpu(layer, x, results):
    expected = step(copy.deepcopy(layer).cpu().double(), x.cpu().double())
    for at, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        # A parameter's gradient sums rows that cancel, and float32 rounds at the size of the rows.
        rows = len(x) if at > 1 and x.itemsize == 4 else 1
        oracle.assert_close(actual.cpu() / rows, wanted / rows, {4: "f", 8: "d"}[x.itemsize])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("n", "d", "degree"),
    [
        (100_003, 4, 3),
        (70_001, 1, 2),
        (20_001, 10, 3),
        (5001, 32, 2),
        (2503, 16, 4),
        (1201, 128, 2),
        (601, 4, 25),
        (1, 16, 6),
        (5, 3000, 2),
        (7, 20_000, 1),
        (9, 6, 22),
    ],
)
def test_large_shapes_are_right_and_repeatable(n, d, degree, dtype):
    layer, x = PolynomialExpansion(d, degree, "cuda"), random(n, d, dtype=dtype)
    results = step(layer, x)
    assert all(map(torch.equal, results, step(layer, x)))
    layer.update_standardization(x)
    expected = Standardizer(layer.basis).update(x.cpu().numpy())
    oracle.assert_close(layer.means.cpu(), expected.means)
    oracle.assert_close(layer.stds.cpu(), expected.stds)
    assert_same_as_cpu(PolynomialExpansion(d, degree), x, results)


@pytest.mark.parametrize("outputs", [1, 5, 40])
@pytest.mark.parametrize(("n", "d", "degree"), [(9001, 4, 3), (2001, 60, 2), (3, 6, 22)])
def test_polynomial_linear(n, d, degree, outputs):
    layer = PolynomialLinear(d, outputs, degree, device="cuda", dtype=torch.float64)
    x = random(n, d, dtype=torch.float64)
    layer.update_standardization(random(500, d))
    results = step(layer, x)
    assert all(map(torch.equal, results, step(layer, x)))
    assert_same_as_cpu(layer, x, results)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize(
    ("n", "d", "degree"), [(70_001, 10, 3), (4001, 16, 4), (5, 6, 22), (9, 44, 2)]
)
def test_large_jvp_and_evaluate(n, d, degree, dtype):
    import cupy

    basis, x = Basis(d, degree, family="legendre"), sample((n, d), dtype) / 2
    for method, other in [
        (basis.jvp, sample((n, d), dtype, 1)),
        (basis.evaluate, sample((basis.n_terms, 3), dtype)),
    ]:
        expected = method(x.astype(float), other.astype(float))
        oracle.assert_close(method(cupy.asarray(x), cupy.asarray(other)).get(), expected, dtype)


def test_kernels_run_and_never_wait():
    layer, x = PolynomialExpansion(5, 3, "cuda"), random(1000, 5)
    layer.update_standardization(x)
    step(layer, x)
    with torch.profiler.profile() as profile:
        step(layer, x)
        torch.cuda.synchronize()
    assert sum("polycore" in event.name for event in profile.events()) == 4  # two arithmetics
    torch.cuda._sleep(2 * 10**9)
    layer.stds.mul_(1e-30)
    step(layer, x)
    assert not torch.cuda.current_stream().query()


def test_side_stream():
    layer, source = PolynomialExpansion(4, 3, "cuda"), random(5000, 4)
    x = torch.zeros_like(source)
    step(layer, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = step(layer, x.copy_(source))
    torch.cuda.synchronize()
    assert_same_as_cpu(layer, source, results)


def test_backward_called_from_another_stream():
    layer, x = PolynomialExpansion(4, 3, "cuda"), random(5000, 4)
    step(layer, x)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        out = layer(x.requires_grad_())
    torch.cuda._sleep(10**8)
    (gradient,) = torch.autograd.grad(out, x, torch.ones_like(out))
    assert_close(gradient, torch.autograd.grad(layer(x).sum(), x)[0])


def offset(n, d):
    """Their terms are all but cancelled by their means, which float32 cannot do."""
    return 1e4 + random(n, d)


@pytest.mark.parametrize("n", [300, 200_001])
def test_a_cuda_graph_follows_statistics_written_later(n):
    """The basis was never seen before, so its tables are uploaded during the capture."""
    layer, x = PolynomialExpansion(7, (2, 3), "cuda"), torch.zeros(n, 7, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, x)
    for points in (random(n, 7), offset(n, 7), random(n, 7, seed=1)):
        layer.update_standardization(x.copy_(points), reset=True)
        graph.replay()
        assert_same_as_cpu(layer, x, results)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("kind", [PolynomialExpansion, PolynomialLinear])
def test_compile(kind, mode):
    torch.compiler.reset()
    layer = (
        kind(4, 3, device="cuda") if kind is PolynomialExpansion else kind(4, 2, 3, device="cuda")
    )
    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    # A warm-up, a capture and replays, of which the later ones follow writes.
    for seed in range(3):
        x = random(50, 4, seed=seed)
        assert_same_as_cpu(layer, x, step(compiled, x))
    for x in (offset(50, 4), random(50, 4)):
        layer.update_standardization(x[:10], reset=True)
        assert_same_as_cpu(layer, x, step(compiled, x))
    if mode == "default":  # a replayed graph calls no operator
        with torch.profiler.profile() as profile:
            step(compiled, random(50, 4))
        assert {"polycore::expand", "polycore::gradients"} <= {e.name for e in profile.events()}


def trained_on(low, high, n):
    """A layer with that domain and its statistics, and points within it."""
    layer = PolynomialLinear(7, 2, 3, device="cuda", family=Jacobi(1, 2), domain=(low, high))
    x = (low + high) / 2 + (high - low) / 2 * random(n, 7)
    layer.update_standardization(x)
    return layer, x


@pytest.mark.parametrize("n", [300, 200_001])
@pytest.mark.parametrize("recorder", ["graph", "reduce-overhead"])
def test_a_checkpoint_loaded_after_a_capture_brings_its_domain_and_statistics(recorder, n):
    layer, x = trained_on(-1, 1, n)
    if recorder == "graph":
        step(layer, x)  # autograd sets itself up outside the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(layer, x)
    else:
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, mode=recorder)
        for _ in range(3):  # a warm-up, the capture and a replay
            step(compiled, x)
    for low, high in [(280, 320), (1e5, 1.02e5)]:
        trained, points = trained_on(low, high, n)
        layer.load_state_dict(trained.state_dict())
        x.copy_(points)
        if recorder == "graph":
            graph.replay()
        else:
            with torch.compiler.set_stance("fail_on_recompile"):
                results = step(compiled, x)
        # The weights' gradient sums float32 over all the rows, so the reference is the same card.
        for actual, wanted in zip(results, step(trained, x), strict=True):
            assert_close(actual, wanted)
        oracle.assert_close(results[0][:99].cpu(), trained.cpu()(x[:99].cpu()).detach(), "f")


@pytest.mark.parametrize("n", [301, 70_001])
def test_strided_input(n):
    layer, base = PolynomialLinear(10, 3, 3).to("cuda", torch.float64), random(2 * n, 21).double()
    for x in (base[::2, 1::2], base[:n, :10].T.contiguous().T, base[:1, :10].expand(n, 10)):
        for each in (layer, PolynomialExpansion(10, 3, "cuda")):
            assert_same_as_cpu(each, x, step(each, x))


def derivatives_of(layer, x):
    """Up to the third order, by the methods, by autograd and by torch.func."""
    x = x.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    (curves,) = torch.autograd.grad(slopes.square().sum(), x, create_graph=True)
    loss = curves.square().mean() + layer.laplacian(x).square().mean()
    few = x.detach()[:2000]
    hessians = layer.hessian(few), torch.vmap(torch.func.hessian(layer))(few)
    return [
        each.detach().cpu() for each in (*torch.autograd.grad(loss, [x, layer.weight]), *hessians)
    ]


@pytest.mark.parametrize(("n", "d", "degree"), [(2001, 4, 4), (70_001, 10, 3), (3, 6, 14)])
def test_higher_derivatives(n, d, degree):
    layer = PolynomialLinear(d, 2, degree, device="cuda", dtype=torch.float64, family="legendre")
    x = random(n, d, dtype=torch.float64)
    layer.update_standardization(random(500, d))
    results = derivatives_of(layer, x)
    assert all(map(torch.equal, results, derivatives_of(layer, x)))
    for actual, wanted in zip(results, derivatives_of(layer.cpu(), x.cpu()), strict=True):
        assert_close(actual, wanted, rtol=0, atol=1e-10 * wanted.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_once(dtype):
    layer = PolynomialExpansion(1, 3, "cuda")
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)[:, None]
    assert_close(layer(x), layer(x.float()).to(dtype), rtol=0, atol=0, equal_nan=True)
    x = random(100, 1, dtype=dtype).requires_grad_()
    gradients = [torch.autograd.grad(layer(each).sum(), x)[0] for each in (x, x.float())]
    assert torch.equal(*gradients)
    with torch.autocast("cuda", dtype):
        assert layer(torch.tensor([257.0], device="cuda"))[:2].tolist() == [257, 66049]
        assert layer(x).dtype == torch.float32


def test_scratch_memory_is_bounded():
    layer, x = PolynomialLinear(50, 8, 4, device="cuda"), random(2048, 50)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer.update_standardization(x)
    step(layer, x)
    results = 3 * layer.weight.nbytes  # its gradient, and the copies of the statistics
    assert torch.cuda.max_memory_allocated() - before <= 128 * 2**20 + results


def test_output_past_32_bits():
    layer, x = PolynomialExpansion(32, 2, "cuda"), random(7_700_001, 32, dtype=torch.bfloat16)
    out = layer(x.requires_grad_())
    assert out.numel() > 2**32
    (gradient,) = torch.autograd.grad(out, x, out.detach())
    tail = x.detach()[-100:].requires_grad_()
    assert torch.equal(out[-100:], layer(tail))
    assert torch.equal(gradient[-100:], torch.autograd.grad(layer(tail), tail, out[-100:])[0])


def test_moving_keeps_the_statistics_and_mixing_is_refused():
    layer, x = PolynomialExpansion(3, 2), random(50, 3)
    layer.update_standardization(x)
    means = layer.means.clone()
    with pytest.raises(ValueError, match="cuda:0, but the layer is on cpu"):
        layer(x)
    with pytest.raises(ValueError, match="cpu, but the layer is on cuda"):
        layer.to("cuda", torch.half)(x.cpu())
    assert torch.equal(layer.cpu().means, means)


def test_nested_derivatives():
    layer, x = PolynomialExpansion(3, 3, "cuda"), random(4, 3, dtype=torch.float64)
    for _ in range(2):  # the second time with the tables that the first one kept
        hessian = torch.vmap(torch.func.hessian(layer))(x)
        oracle.assert_close(hessian.cpu(), oracle.hessian(x.cpu(), degree=3))
    assert torch.autograd.gradgradcheck(layer, x.requires_grad_(), nondet_tol=1e-12)


def test_without_the_extra(monkeypatch, request):
    layer, x = PolynomialExpansion(4, 3, "cuda"), random(50, 4)
    monkeypatch.setitem(sys.modules, "polycore.kernels.cuda", None)
    for remembered in (cuda._working_gpu, interop._has_kernels):
        remembered.cache_clear()
        request.addfinalizer(remembered.cache_clear)
    with pytest.warns(UserWarning, match=r"polycore-features\[cu1") as caught:
        layer.update_standardization(x)
        results = step(layer, x)
    assert sum("polycore" in str(each.message) for each in caught) == 1
    assert_same_as_cpu(layer, x, results)


@pytest.mark.parametrize("n", [300, 2_000_001])
def test_a_cupy_graph_outlives_an_update(n):
    import cupy

    x = cupy.asarray(sample((n, 3)))
    standardizer, stream = Standardizer(Basis(3, 2)).update(x), cupy.cuda.Stream(non_blocking=True)
    expected, out = standardizer.expand(x).get(), cupy.empty((n, 9))
    with stream:
        stream.begin_capture()
        standardizer.expand(x, out=out)
        graph = stream.end_capture()
        standardizer.update(x + 5).expand(x)
        gc.collect()
        others = [cupy.ones(27) for _ in range(50)]
        graph.launch()
        assert all((each == 1).all() for each in others)
        np.testing.assert_array_equal(out.get(), expected)


def test_cupy_stream_foreign_arrays_and_mixed_devices():
    import cupy

    basis, x = Basis(3, 2), sample((1000, 3))
    source, late = cupy.asarray(x), cupy.zeros(x.shape)
    basis.expand(source)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(10**8)
        late[...] = source
        out = basis.expand(late[::-1], out=cupy.empty((1000, 9), order="F"))
    stream.synchronize()
    oracle.assert_close(out.get(), oracle.expand(x[::-1], degree=2))
    oracle.assert_close(basis.expand(torch.from_numpy(x).cuda()).get(), out.get()[::-1])
    with pytest.raises(ValueError, match="v is on the CPU"):
        basis.jvp(source, x)
    with pytest.raises(ValueError, match="v is on a GPU"):
        basis.jvp(x, source)
    with pytest.raises(TypeError, match="expected a cupy array"):
        basis.expand(source, out=np.empty((1000, 9)))
    with pytest.raises(ValueError, match="overlaps"):
        basis.expand(out[:, :3], out=out)
