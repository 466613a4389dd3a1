"""`polycore.kernels.interface.Kernels` on one stream of one GPU, for any library's arrays.

Nothing here waits for the GPU, except `moments`, whose result goes to the host.
"""

from array import array
from itertools import chain
from typing import Any, Protocol

import numpy as np

from polycore.kernels.cuda.arguments import MOST_OUTPUTS, Buffers, Matrix, SweepName, Widths
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.kernels.cuda.jobs import DOUBLE, EITHER, SINGLE, CallShape, CudaJob, recent_jobs
from polycore.kernels.cuda.loading import load_prepare, load_sweep
from polycore.kernels.cuda.tiling import THREADS
from polycore.kernels.interface import Array, GroupMoments, Intervals, Statistics, Terms
from polycore.statistics.precision import exceeds_float32
from polycore.terms import domains
from polycore.terms.plan import Plan

_NO_MATRIX = Matrix()


class ArrayOwner(Protocol):
    """What the kernels need from the library that owns the arrays."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Contiguous memory, whose reuse is ordered after the stream's earlier launches."""

    def address(self, array: Array) -> int: ...

    def steps(self, matrix: Array) -> tuple[int, ...]:
        """The strides of a matrix, in elements."""

    def dtype_name(self, array: Array) -> str: ...

    def column_maxima(self, matrix: Array) -> Array: ...

    def to_host(self, array: Array) -> np.ndarray: ...


class CudaKernels:
    most_fused_outputs = MOST_OUTPUTS
    block_size = 2**24

    def __init__(self, gpu: Gpu, stream: int, owner: ArrayOwner) -> None:
        self._gpu, self._stream, self._owner = gpu, stream, owner

    def expand(self, terms: Terms, out: Array) -> None:
        self._run(self._job("expand", terms), terms, out)

    def pull_back(self, terms: Terms, cotangent: Array, out: Array) -> None:
        self._run(self._job("pull_back", terms), terms, out, cotangent)

    def evaluate(self, terms: Terms, weights: Array, out: Array) -> None:
        outputs = weights.shape[0]
        job = self._job("evaluate_one" if outputs == 1 else "evaluate_many", terms, outputs)
        self._run(job, terms, out, weights=weights)

    def evaluate_gradients(
        self,
        terms: Terms,
        weights: Array | None,
        cotangent: Array,
        for_x: Array | None,
        for_weights: Array | None,
    ) -> None:
        outputs = cotangent.shape[1]
        if for_x is not None:
            job = self._job("pull_back_weighted", terms, outputs)
            self._run(job, terms, for_x, cotangent, weights)
        if for_weights is None:
            return
        job = self._job("weight_gradient", terms, outputs)
        if job.row_sets == 1:  # so a gradient too large for the scratch memory needs none
            for_weights[...] = 0
            self._run(job, terms, for_weights, cotangent)
        else:
            dtype = self._owner.dtype_name(terms.x)
            for_weights[...] = self._accumulate(job, terms, outputs, dtype, cotangent).sum(0)

    def moments(self, terms: Terms) -> GroupMoments:
        n_rows = terms.x.shape[0]
        state = self._accumulate(self._job("moments", terms), terms, 4, "float64")
        counts, means, squares, sizes = (state[:, at] for at in range(4))
        if len(state) > 1:
            # The sets of rows are merged into the first, by the formula of Chan, Golub and LeVeque.
            offsets = means - means[0]  # which keeps a constant term exact
            shift = (counts[:, :1] / n_rows * offsets).sum(0)
            offsets -= shift
            squares += counts * offsets * offsets
            means[0] += shift
            squares[0], sizes[0] = squares.sum(0), self._owner.column_maxima(sizes)
        return GroupMoments(np.full((1, 1), n_rows), *self._owner.to_host(state[0, 1:, None]))

    def _job(self, sweep: SweepName, terms: Terms, outputs: int = 0) -> CudaJob:
        plan, x, statistics, directions, domain = terms
        stored, is_scaled = self._owner.dtype_name(x), statistics is not None
        if stored == "float64" or sweep == "moments":
            dtypes: tuple[str, ...] = DOUBLE
        else:
            dtypes = SINGLE if statistics is None else _arithmetics(statistics)
        orders = tuple([each.order for each in directions]) if directions else ()
        is_mapped = (domain or plan.derived(_default_domain)) is not None
        shape = CallShape(sweep, stored, dtypes, x.shape[0], outputs, orders, is_scaled, is_mapped)
        return plan.derived(recent_jobs, self._gpu)(shape)

    def _accumulate(
        self, job: CudaJob, terms: Terms, depth: int, dtype: str, cotangent: Array | None = None
    ) -> Array:
        """Runs a sweep that keeps `depth` running values for each set of rows and each column."""
        shape = job.row_sets, depth, terms.plan.n_terms
        sums = self._owner.allocate(shape, dtype)
        sums[...] = 0
        self._run(job, terms, sums.reshape(-1, shape[2]), cotangent)
        return sums

    def _matrix(self, operand: Array | None) -> Matrix:
        if operand is None:
            return _NO_MATRIX
        row_step, column_step = self._owner.steps(operand)
        return Matrix(self._owner.address(operand), row_step, column_step)

    def _addresses(self, arrays: dict[str, Array], memo: dict[Any, Any] | None) -> dict[str, int]:
        """Arrays that come with a memo are constants on the host, and are uploaded once."""
        if memo is None:
            return {name: self._owner.address(each) for name, each in arrays.items()}
        upload = memo.get(gpu := self._gpu) or memo.setdefault(gpu, Upload(gpu, arrays))
        gpu.keep_if_captured(self._stream, upload)
        return upload.addresses

    def _buffers(self, job: CudaJob, terms: Terms, scratch: dict[str, Array]) -> Buffers:
        addresses = self._addresses(scratch, None)
        if (statistics := terms.statistics) is not None:
            means, stds, memo = statistics
            addresses |= self._addresses({"means": means, "stds": stds}, memo)
        if (domain := terms.domain or terms.plan.derived(_default_domain)) is not None:
            addresses |= self._addresses({"domain": domain.ends}, domain.memo)
        return Buffers(job.linear, **addresses)

    def _run(
        self,
        job: CudaJob,
        terms: Terms,
        out: Array,
        cotangent: Array | None = None,
        weights: Array | None = None,
    ) -> None:
        gpu, stream, allocate = self._gpu, self._stream, self._owner.allocate
        gpu.keep_if_captured(stream, *job.uploads)
        scratch = {name: allocate((size,), dtype) for name, (size, dtype) in job.scratch.items()}
        buffers, operands = self._buffers(job, terms, scratch), (terms.x, cotangent, weights, out)
        matrices = [self._matrix(each) for each in operands]
        directions = [self._matrix(each.vectors) for each in terms.directions]
        words = array("q", chain(buffers, *matrices, *directions))
        if job.preparers:
            own = array("q", (*job.prepared, *buffers))
            gpu.launch(load_prepare(gpu), (job.preparers, 1), THREADS, 0, stream, own)
        for key, layout, leading_words in job.launches:
            if key.constants is not None:
                key = key._replace(widths=Widths(*map(_width, operands, matrices)))
            function, threads = load_sweep(gpu, key), layout.sizes.threads
            gpu.launch(
                function, layout.grid, threads, layout.shared_bytes, stream, leading_words + words
            )


def _arithmetics(statistics: Statistics) -> tuple[str, ...]:
    """Those that x narrower than float64 may need. The host can only tell for constants."""
    means, stds, memo = statistics
    if memo is None:
        return EITHER
    if __name__ not in memo:
        with np.errstate(over="ignore"):
            memo[__name__] = DOUBLE if exceeds_float32(means, stds).any() else SINGLE
    return memo[__name__]


def _default_domain(plan: Plan) -> Intervals | None:
    """What stands in for a missing domain, if the family's polynomial of degree 1 is not x."""
    if not plan.mapping(np.float64).size:
        return None
    return Intervals(domains.unit(plan.n_features), {})


def _width(operand: Array | None, matrix: Matrix) -> int:
    """0 unless it is contiguous. Other strides stay arguments, or each would cost a build."""
    if operand is None or (matrix.row_step, matrix.column_step) != (operand.shape[1], 1):
        return 0
    return matrix.row_step
