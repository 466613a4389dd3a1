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

from benchmarks import contests, rivals, sweep
from benchmarks.suites import VARIED
from benchmarks.tables import Work, duration, header, result_cells, row, table, verdict
from benchmarks.timing import CHECKED_ROWS, Call, Case, Contest, race, wall_clock
from polycore import Basis
from tests import oracle

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
SHAPES = [(4, 3), (10, 3), (32, 2), (128, 2), (16, 4), (7, 4), (3, 9), (50, 2)]


def full(case: Case) -> Case:
    return case._replace(rows=2**28 // len(case.terms))


def _wait_for_jax(result: object) -> None:
    """JAX runs on a stream of its own, which torch's events do not see."""
    if isinstance(result, jax.Array):
        result.block_until_ready()


def event_clock(call: Call, repeats: int) -> float:
    """One call goes ahead, so that the card is busy while the host prepares the timed ones."""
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
    return torch.from_numpy(case.points()).cuda(), torch.rand(
        case.rows, len(case.terms), device="cuda"
    )


def _fastest(call: Call) -> float:
    call()
    return float(np.median([event_clock(call, 5) for _ in range(5)]))


def _jax_step(form: rivals.Form, x: jax.Array, g: jax.Array) -> Call:
    @jax.jit
    def step(x: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        terms, pull_back = jax.vjp(form, x)
        return terms, pull_back(g)[0]

    return lambda: step(x, g)[1]


def _shape_rows(case: Case) -> tuple[str, str, str]:
    layer, (x, g), forms = (
        contests.torch_layer(case, "cuda"),
        _tensors(case),
        rivals.torch_forms(case, device="cuda"),
    )
    head = x[:CHECKED_ROWS].cpu().numpy()
    terms = oracle.expand(head, **case.options)
    calls: dict[str, Call] = {name: partial(form, x) for name, form in forms.items()}
    jitted = {name: jax.jit(form) for name, form in rivals.jax_forms(case).items()}
    held = jax.numpy.from_dlpack(x)
    calls |= {name: partial(form, held) for name, form in jitted.items()}
    forward = race(Contest(partial(layer, x), calls, terms, clock=event_clock))
    calls = {name: contests.torch_call(form, x, g) for name, form in forms.items()}
    owed = jax.numpy.from_dlpack(g)
    calls |= {name: _jax_step(form, held, owed) for name, form in jitted.items()}
    gradient = oracle.vjp(head[:1], g[:1].cpu().numpy(), **case.options)
    step = race(Contest(contests.torch_call(layer, x, g), calls, gradient, clock=event_clock))
    halves = _fastest(partial(layer, x.bfloat16())) / forward.ours
    points = cupy.asarray(x)
    jvp = _fastest(partial(layer.basis.jvp, points, points.copy())) / forward.ours
    layer.update_standardization(x)
    standardized = _fastest(contests.torch_call(layer, x, g))
    return (
        row(case, *result_cells(forward), verdict(forward.ours <= 0.39e-3)),
        row(
            case,
            *result_cells(step),
            duration(standardized),
            verdict(max(step.ours, standardized) <= 0.9e-3),
        ),
        row(case, f"{jvp:.2f}×", verdict(jvp <= 1.25), f"{halves:.2f}×", verdict(halves <= 0.65)),
    )


def _first_call(case: Case) -> float:
    layer, x = contests.torch_layer(case, "cuda"), torch.rand(case.rows, case.inputs, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    layer(x)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _beside_plain_powers(case: Case, is_backward: bool) -> Contest:
    calls: list[Call] = []
    for each in (case, full(case._replace(extra=()))):
        basis, (x, g) = Basis(each.inputs, **each.options), map(cupy.asarray, _tensors(each))
        calls.append(partial(basis.vjp, x, g) if is_backward else partial(basis.expand, x))
    return Contest(calls[0], {"plain powers": calls[1]}, None, clock=event_clock)


def _on_the_gpu(contest: Callable[..., Contest], case: Case, **options: int) -> Contest:
    return replace(contest(case, device="cuda", **options), clock=event_clock)


def lines(seed: int, cases: int) -> Iterator[str]:
    small = Case(500, 4, 3)
    firsts = [_first_call(case) for case in (small, Case(500, 9, 2), full(Case(1, 6, 3)))]
    layer, (x, _) = contests.torch_layer(small, "cuda"), _tensors(small)
    launch = min(wall_clock(partial(layer, x), 1000) for _ in range(5))
    yield "\n## Latency\n"
    yield from header("Call", "Time", "Target", "")
    yield row(f"forward at {small}", duration(launch), "25 µs", verdict(launch <= 25e-6))
    names = "the first in a process", "a new basis, small", "a new basis, large"
    for name, seconds in zip(names, firsts, strict=True):
        yield row(name, duration(seconds), "3 s", verdict(seconds <= 3))

    values = torch.rand(2**28, device="cuda")
    read, fill = _fastest(values.sum), _fastest(partial(values.fill_, 1.5))
    forward, step, others = zip(
        *(_shape_rows(full(Case(1, *shape))) for shape in SHAPES), strict=True
    )
    yield f"\n## Forward\n\nTarget: 0.39 ms. The floor is {duration(fill)}.\n"
    yield from (*header("Case", "polycore", "Fastest rival", "Speed-up", "Target"), *forward)
    yield f"\n## Forward and backward\n\nTarget: 0.90 ms. The floor is {duration(fill + read)}.\n"
    yield from (
        *header("Case", "polycore", "Fastest rival", "Speed-up", "Standardized", "Target"),
        *step,
    )
    yield "\n## JVP and bfloat16\n\nAs times of the float32 forward. Targets: 1.25× and 0.65×.\n"
    yield from (*header("Case", "JVP", "Target", "bfloat16", "Target"), *others)
    for name in ("forward", "backward"):
        contest = partial(_beside_plain_powers, is_backward=name == "backward")
        yield from table(
            Work(f"Families and chosen terms, {name}", contest, map(full, VARIED), 1 / 1.5)
        )
    for outputs in (1, 8):
        linear = partial(_on_the_gpu, contests.torch_linear, outputs=outputs)
        title = f"`PolynomialLinear`, forward and backward, {outputs} wide"
        yield from table(Work(title, linear, [full(Case(1, *shape)) for shape in SHAPES[:3]], 2))
    operations = {
        "torch forward": sweep.Operation(partial(_on_the_gpu, contests.torch_forward)),
        "torch forward and backward": sweep.Operation(partial(_on_the_gpu, contests.torch_step)),
    }
    yield "\n## Random cases"
    yield from sweep.lines(operations, seed, cases * len(operations) // len(sweep.OPERATIONS))
