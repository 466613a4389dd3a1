"""The CUDA kernels, timed by events on 2**28 output values. The targets are for an H100."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import cupy
import jax
import numpy as np
import torch

from benchmarks import contests, rivals
from benchmarks.cases import VARIED, Case
from benchmarks.suites import bench_derivatives, bench_sweep, bench_torch
from benchmarks.tables import Figures, Race, Sweep
from benchmarks.timing import CHECKED_ROWS, Call, Contest, wall_clock
from polycore import Basis
from tests import oracle
from tests.devices import DEVICE, IS_EMULATED

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
SHAPES = [(4, 3), (10, 3), (32, 2), (128, 2), (16, 4), (7, 4), (3, 9), (50, 2)]
VALUES, SMALL, SMALL_CALLS = 2**28, Case(500, 4, 3), 1000
FORWARD_TARGET, STEP_TARGET, HALVES_TARGET = 0.39e-3, 0.9e-3, 0.65
if IS_EMULATED:  # a rehearsal of the short run, whose times mean nothing
    SHAPES, VALUES, SMALL, SMALL_CALLS = [(2, 2)], 40, Case(2, 1, 2), 1


def full(case: Case, values: int = VALUES) -> Case:
    return case._replace(rows=max(values // len(case.terms), 1))


def _wait_for_jax(result: object) -> None:
    """JAX runs on a stream of its own, which torch's events do not see."""
    if isinstance(result, jax.Array):
        result.block_until_ready()


def event_clock(call: Call, repeats: int) -> float:
    """One call goes ahead, so that the card is busy while the host prepares the timed ones."""
    if IS_EMULATED:
        return wall_clock(call, 1)
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _wait_for_jax(call())
    start.record()
    for _ in range(repeats + 4):
        result = call()
    _wait_for_jax(result)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / (repeats + 4)


def _tensors(case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    cotangent = torch.rand(case.rows, len(case.terms), device=DEVICE)
    return torch.from_numpy(case.points()).to(DEVICE), cotangent


def _fastest(call: Call) -> float:
    call()
    return float(np.median([event_clock(call, 5) for _ in range(5)]))


def _jax_step(form: rivals.Form, x: jax.Array, g: jax.Array) -> Call:
    @jax.jit
    def step(x: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        terms, pull_back = jax.vjp(form, x)
        return terms, pull_back(g)[0]

    return lambda: step(x, g)[1]


def _forward(case: Case) -> Contest:
    x, forms = _tensors(case)[0], rivals.torch_forms(case, not IS_EMULATED, DEVICE)
    calls: dict[str, Call] = {name: partial(form, x) for name, form in forms.items()}
    held = jax.numpy.from_dlpack(x)
    calls |= {name: partial(jax.jit(form), held) for name, form in rivals.jax_forms(case).items()}
    terms = oracle.expand(x[:CHECKED_ROWS].cpu().numpy(), **case.options)
    return Contest(
        partial(bench_torch.torch_layer(case, DEVICE), x), calls, terms, clock=event_clock
    )


def _step(case: Case) -> Contest:
    (x, g), forms = _tensors(case), rivals.torch_forms(case, not IS_EMULATED, DEVICE)
    calls = {name: contests.torch_call(form, x, g) for name, form in forms.items()}
    held = jax.numpy.from_dlpack(x), jax.numpy.from_dlpack(g)
    calls |= {name: _jax_step(form, *held) for name, form in rivals.jax_forms(case).items()}
    gradient = oracle.vjp(x[:1].cpu().numpy(), g[:1].cpu().numpy(), **case.options)
    ours = contests.torch_call(bench_torch.torch_layer(case, DEVICE), x, g)
    return Contest(ours, calls, gradient, clock=event_clock)


def _variants() -> Iterator[tuple[str | float, ...]]:
    for case in FULL:
        layer, (x, g) = bench_torch.torch_layer(case, DEVICE), _tensors(case)
        forward, points = _fastest(partial(layer, x)), cupy.asarray(x)
        jvp = _fastest(partial(layer.basis.jvp, points, points.copy())) / forward
        halves = _fastest(partial(layer, x.bfloat16())) / forward
        layer.update_standardization(x)
        step = _fastest(contests.torch_call(layer, x, g))
        yield (
            str(case),
            jvp,
            jvp <= 1.25,
            halves,
            halves <= HALVES_TARGET,
            step,
            step <= STEP_TARGET,
        )


def _alone(case: Case) -> Iterator[tuple[str | float, ...]]:
    """The targets that need no rival, and so no wait for a rival's compiler."""
    layer, (x, g) = bench_torch.torch_layer(case, DEVICE), _tensors(case)
    forward, step = _fastest(partial(layer, x)), _fastest(contests.torch_call(layer, x, g))
    halves = _fastest(partial(layer, x.bfloat16())) / forward
    met = forward <= FORWARD_TARGET, step <= STEP_TARGET, halves <= HALVES_TARGET
    yield str(case), forward, met[0], step, met[1], halves, met[2]


def _floors() -> Iterator[tuple[float, float]]:
    values = torch.rand(VALUES, device=DEVICE)
    fill = _fastest(partial(values.fill_, 1.5))
    yield fill, fill + _fastest(values.sum)


_synchronize = torch.get_device_module(DEVICE).synchronize


def _first_call(case: Case) -> float:
    layer, x = (
        bench_torch.torch_layer(case, DEVICE),
        torch.rand(case.rows, case.inputs, device=DEVICE),
    )
    _synchronize()
    start = time.perf_counter()
    layer(x)
    _synchronize()
    return time.perf_counter() - start


def _beside_plain_powers(case: Case, is_backward: bool) -> Contest:
    calls: list[Call] = []
    for each in (case, full(case._replace(extra=()))):
        basis, (x, g) = Basis(each.inputs, **each.options), map(cupy.asarray, _tensors(each))
        calls.append(partial(basis.vjp, x, g) if is_backward else partial(basis.expand, x))
    return Contest(calls[0], {"plain powers": calls[1]}, None, clock=event_clock)


def _on_the_gpu(contest: Callable[..., Contest], case: Case, **options: object) -> Contest:
    return replace(contest(case, device=DEVICE, **options), clock=event_clock)


def _latencies() -> Iterator[tuple[str, float, float, bool]]:
    firsts = [
        _first_call(case)
        for case in (SMALL, SMALL._replace(inputs=9, degree=2), full(Case(1, 6, 3)))
    ]
    layer, (x, _) = bench_torch.torch_layer(SMALL, DEVICE), _tensors(SMALL)
    launch = min(wall_clock(partial(layer, x), SMALL_CALLS) for _ in range(5))
    yield f"forward at {SMALL}", launch, 25e-6, launch <= 25e-6
    names = "the first in a process", "a new basis, small", "a new basis, large"
    for name, seconds in zip(names, firsts, strict=True):
        yield name, seconds, 3, seconds <= 3


FULL = [full(Case(1, *shape)) for shape in SHAPES]
_OPERATIONS = {
    "forward": bench_sweep.Operation(
        partial(_on_the_gpu, bench_torch.torch_forward), most_bytes=1e9
    ),
    "forward and backward": bench_sweep.Operation(
        partial(_on_the_gpu, bench_torch.torch_step), most_bytes=1e9
    ),
}

_LATENCY = Figures(
    "Latency", {"Call": "", "Time": "seconds", "Target": "seconds", "": ""}, _latencies
)
_FLOORS = Figures("Floors", {"Forward": "seconds", "Forward and backward": "seconds"}, _floors)
_FORWARD = Race("Forward", _forward, FULL, seconds=FORWARD_TARGET)
_STEP = Race(
    "Forward and backward", _step, FULL, seconds=STEP_TARGET, bar="PyTorch forward + backward, GPU"
)
_LINEAR = [
    Race(
        f"`PolynomialLinear`, {k} wide",
        partial(_on_the_gpu, bench_torch.torch_linear, outputs=k),
        FULL[:3],
        3,
    )
    for k in (1, 8)
]
_LAPLACIAN, _HESSIAN = (
    Race(
        title,
        partial(_on_the_gpu, contest),
        [full(case, VALUES // 8) for case in FULL[:2]],
        6,
        note="An eighth of the usual rows, to leave room for the rivals' many copies of the terms.",
    )
    for title, contest in {
        "`PolynomialLinear`, Laplacian in the loss": partial(
            bench_derivatives.linear_step, loss=bench_derivatives.laplacian_loss
        ),
        "`vmap(hessian)` of `PolynomialLinear`": partial(bench_derivatives.per_row, name="hessian"),
    }.items()
)
_ALONE = {"Case": "", "Forward": "seconds", "0.39 ms": "", "With backward": "seconds", "0.9 ms": ""}
_ALONE |= {"bfloat16": "{:.2f}×", "0.65×": ""}

# For `benchmarks.short`, a case at a time. Each race has its first case before any has its second.
SHORT = [
    _LATENCY,
    _FLOORS,
    *(Figures("Without rivals", _ALONE, partial(_alone, case)) for case in FULL[:5]),
    *(
        race._replace(cases=[race.cases[at]])
        for at in range(2)
        for race in (*_LINEAR, _LAPLACIAN, _FORWARD, _STEP, _HESSIAN)
        if at < len(race.cases)
    ),
]
TITLE = "The CUDA kernels, through PyTorch"
HARDWARE = "the emulator" if IS_EMULATED else torch.cuda.get_device_name()
TABLES = [
    _LATENCY,
    _FORWARD,
    _STEP,
    *(
        Race(
            f"Families and chosen terms, {name}",
            partial(_beside_plain_powers, is_backward=name == "backward"),
            [full(case) for case in VARIED],
            1 / 1.5,
        )
        for name in ("forward", "backward")
    ),
    *_LINEAR,
    _LAPLACIAN,
    _HESSIAN,
    _FLOORS,
    Figures(
        "JVP, bfloat16 and standardization",
        {
            "Case": "",
            "JVP": "{:.2f}×",
            "1.25×": "",
            "bfloat16": "{:.2f}×",
            "0.65×": "",
            "Standardized step": "seconds",
            "0.9 ms": "",
        },
        _variants,
        "The JVP and bfloat16 are times of the float32 forward. Each target follows its figure.",
    ),
    Sweep("Random cases", partial(bench_sweep.draw, _OPERATIONS)),
]
