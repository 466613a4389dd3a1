"""`polycore.kernels.interface.Kernels` on one stream of one GPU, for any library's arrays.

Nothing here waits for the GPU, except `moments`, whose small result goes to the host.
"""

from array import array
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np

from polycore.kernels.cuda import backward, builds, sweeps
from polycore.kernels.cuda.arguments import Buffers, Matrix, Operands
from polycore.kernels.cuda.builds import Sweep, Widths
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.kernels.cuda.jobs import DOUBLE, EITHER, SINGLE, Job, recent_jobs
from polycore.kernels.cuda.tiling import Tiling
from polycore.kernels.interface import Array, GroupMoments, Statistics, Terms
from polycore.statistics.precision import exceeds_float32

_EXPAND = Sweep(sweeps.expand, Tiling.expansion)
_PULL_BACK, _PULL_BACK_WEIGHTED = (
    Sweep(partial(backward.pull_back, is_weighted=each), Tiling.backward) for each in (False, True)
)
_EVALUATE_ONE, _EVALUATE_MANY = (
    Sweep(partial(sweeps.evaluate, at_once=each), partial(Tiling.evaluation, at_once=each))
    for each in (1, 4)
)
_WEIGHT_GRADIENT = Sweep(sweeps.weight_gradient, Tiling.running_sums)
_MOMENTS = Sweep(sweeps.moments, Tiling.running_sums, "float64")
_NO_MATRIX, _NO_WIDTHS = Matrix(), Widths()


class Owner(Protocol):
    """What the kernels need from the library that owns the arrays."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Contiguous memory, whose reuse is ordered after the stream's earlier launches."""

    def address(self, array: Array) -> int: ...

    def steps(self, matrix: Array) -> tuple[int, ...]:
        """The strides of a matrix, in elements."""

    def dtype_name(self, array: Array) -> str: ...

    def to_host(self, array: Array) -> np.ndarray: ...


class CudaKernels:
    most_fused_outputs = sweeps.MOST_OUTPUTS
    block_size = 2**24

    def __init__(self, gpu: Gpu, stream: int, owner: Owner) -> None:
        self._gpu, self._stream, self._owner = gpu, stream, owner

    def expand(self, terms: Terms, out: Array) -> None:
        self._run(self._job(_EXPAND, terms), terms, out)

    def pull_back(self, terms: Terms, cotangent: Array, out: Array) -> None:
        self._run(self._job(_PULL_BACK, terms), terms, out, cotangent)

    def evaluate(self, terms: Terms, weights: Array, out: Array) -> None:
        outputs = weights.shape[0]
        job = self._job(_EVALUATE_ONE if outputs == 1 else _EVALUATE_MANY, terms, outputs)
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
            job = self._job(_PULL_BACK_WEIGHTED, terms, outputs)
            self._run(job, terms, for_x, cotangent, weights)
        if for_weights is not None:
            job, dtype = (
                self._job(_WEIGHT_GRADIENT, terms, outputs),
                self._owner.dtype_name(terms.x),
            )
            for_weights[...] = self._accumulate(job, terms, outputs, dtype, cotangent).sum(0)

    def moments(self, terms: Terms) -> GroupMoments:
        state = self._accumulate(self._job(_MOMENTS, terms), terms, 4, "float64")
        counts, means, squares, sizes = self._owner.to_host(state).swapaxes(0, 1)
        return GroupMoments(counts[:, :1], means, squares, sizes)

    def _job(self, sweep: Sweep, terms: Terms, outputs: int = 0) -> Job:
        plan, x, statistics, directions = terms
        stored, is_scaled = self._owner.dtype_name(x), statistics is not None
        if (sweep.dtype or stored) == "float64":
            dtypes: tuple[str, ...] = DOUBLE
        elif statistics is None:
            dtypes = SINGLE
        else:
            dtypes = EITHER if statistics.memo is None else self._constants(statistics)[1]
        orders = tuple([each.order for each in directions]) if directions else ()
        prepare = plan.derived(recent_jobs)
        return prepare(self._gpu, sweep, stored, dtypes, x.shape[0], outputs, orders, is_scaled)

    def _constants(self, statistics: Statistics) -> tuple[Upload, tuple[str, ...]]:
        """A copy of statistics that never change, and the arithmetic that they need."""
        (means, stds, memo), gpu = statistics, self._gpu
        assert memo is not None
        if gpu not in memo:
            with np.errstate(over="ignore"):
                dtypes = DOUBLE if exceeds_float32(means, stds).any() else SINGLE
            memo.setdefault(gpu, (gpu.upload({"means": means, "stds": stds}), dtypes))
        return memo[gpu]

    def _accumulate(
        self, job: Job, terms: Terms, depth: int, dtype: str, cotangent: Array | None = None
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

    def _buffers(self, job: Job, terms: Terms) -> tuple[Buffers, dict[str, Array]]:
        """Also the arrays among them that must live until the launches are made."""
        owner, statistics, n_terms = self._owner, terms.statistics, terms.plan.n_terms
        uploads, arrays, addresses = job.uploads, {}, {}
        if statistics is not None and statistics.memo is None:
            arrays = {"means": statistics.means, "stds": statistics.stds}
        elif statistics is not None:
            upload = self._constants(statistics)[0]
            uploads, addresses = [*uploads, upload], dict(upload.addresses)
        self._gpu.keep_if_captured(self._stream, *uploads)
        if job.tabulators:
            arrays["findings"] = owner.allocate((job.tabulators,), "int32")
            arrays["single_table"] = owner.allocate((2, n_terms), "float32")
            arrays["double_table"] = owner.allocate((3, n_terms), "float64")
        if job.workspace_bytes:
            workspace = owner.allocate((job.workspace_bytes // 8,), "float64")
            arrays["single_workspace"] = arrays["double_workspace"] = workspace
        for name, each in arrays.items():
            addresses[name] = owner.address(each)
        return Buffers(**addresses), arrays

    def _run(
        self,
        job: Job,
        terms: Terms,
        out: Array,
        cotangent: Array | None = None,
        weights: Array | None = None,
    ) -> None:
        gpu, stream, matrix = self._gpu, self._stream, self._matrix
        buffers, _alive = self._buffers(job, terms)
        vectors = tuple([matrix(each.vectors) for each in terms.directions])
        operands = Operands(
            matrix(terms.x), matrix(cotangent), matrix(weights), matrix(out), vectors
        )
        words, widths = array("q", chain(buffers, *operands[:-1], *vectors)), _NO_WIDTHS
        if job.launches[0].kernel.sizes:
            widths = Widths(
                x=_width(terms.x, operands.x),
                cotangent=_width(cotangent, operands.cotangent),
                weights=_width(weights, operands.weights),
                out=_width(out, operands.out),
            )
        if job.tabulators:
            tabulate, own = builds.load_tabulate(gpu), array("q", (terms.plan.n_terms, *buffers))
            gpu.launch(tabulate, (job.tabulators, 1), gpu.threads, 0, stream, own)
        for kernel, layout, leading_words in job.launches:
            function, threads = builds.load(gpu, kernel, widths), layout.sizes.threads
            gpu.launch(
                function, layout.grid, threads, layout.shared_bytes, stream, leading_words + words
            )


def _width(operand: Array | None, matrix: Matrix) -> int:
    """Kernels are kept for good, so other strides than these, which are endless, stay arguments."""
    if operand is None or (matrix.row_step, matrix.column_step) != (operand.shape[1], 1):
        return 0
    return matrix.row_step
