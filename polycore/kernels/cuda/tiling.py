"""How a call is cut into tiles and blocks: the part of a launch that only depends on shapes.

The sizes were tuned on an H100. Tiles are small enough for several blocks to share a
multiprocessor, where they hide each other's barriers and loads.
"""

import math
from typing import NamedTuple

from polycore.kernels.cuda import program
from polycore.kernels.cuda.arguments import Sizes, word_of
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.terms.plan import Plan

_TILE_BYTES = 56 * 1024
_SECTOR = 32  # bytes
# Outputs of a block. Wide rows and halves need more of them, and twice the threads, to pay for
# their slots and table entries.
_FEW_VALUES, _MANY_VALUES, _WIDE_ROW = 2**13, 2**15, 1024
_PANEL_BYTES_PER_THREAD = 20  # of each row
_WORKSPACE_PANEL_PER_THREAD = 128
_BLOCKS_PER_PROCESSOR = 4  # where each block needs global memory of its own
_STANDBY_BLOCKS_PER_PROCESSOR = 8
_WORKSPACE_BYTES = 2**27
_PADDING = 8  # the most quads added to a group's memory


class Layout(NamedTuple):
    sizes: Sizes
    grid: tuple[int, int]
    shared_bytes: int  # of a block
    workspace_bytes: int  # of all blocks
    transpose: Upload | None = None

    def on_standby(self, gpu: Gpu) -> "Layout":
        """For a kernel that will probably find nothing to do, in few enough blocks to end soon."""
        blocks, column_blocks = self.grid
        most = _ceil(gpu.processors * _STANDBY_BLOCKS_PER_PROCESSOR, column_blocks)
        return self._replace(grid=(min(blocks, most), column_blocks))


def _power_of_two(at_most: int) -> int:
    return 1 << (max(at_most, 1).bit_length() - 1)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _upload_transpose(
    plan: Plan, gpu: Gpu, panel: int, uses_workspace: bool
) -> tuple[Upload, int, int]:
    """The tables, the quads of a plane, and the number of phases."""
    tables, plane = program.make_transpose(plan, panel, word_of(uses_workspace))
    return gpu.upload(tables), plane, len(tables["phases"])


class Tiling(NamedTuple):
    gpu: Gpu
    plan: Plan
    rows: int
    stored_size: int  # of the arrays' items
    itemsize: int  # of the arithmetic
    outputs: int  # of an evaluation
    planes: int  # one for each subset of the directions

    def expansion(self) -> Layout:
        return self._by_column(self.stored_size)

    def running_sums(self) -> Layout:
        return self._by_column(0)

    def _by_column(self, written: int) -> Layout:
        """`written` is the size of an output value, or 0 for a kernel that keeps running sums."""
        pitch, terms = self.planes * self.plan.n_slots + self.outputs, self.plan.n_terms
        is_roomy = written == 2 or terms > _WIDE_ROW
        values = _MANY_VALUES if is_roomy or not written else _FEW_VALUES
        threads = self.gpu.threads * (2 if is_roomy and written else 1)
        groups = self._groups(pitch, values // (2 * terms))
        # This many rows apart, outputs start alike within a sector.
        in_sector = _SECTOR // written if written else 1
        alike = in_sector // math.gcd(in_sector, terms)
        period = min(groups, max(2 * _power_of_two(threads // terms), alike))
        # Each block fills all the slots again, so it takes several times as many columns.
        column_blocks = min(max(terms // max(8 * self.plan.n_slots, values // 4), 1), 2**15)
        alignment = program.WARP if written else 1
        span = _ceil(period * terms + alignment - 1, column_blocks * alignment) * alignment
        own = {"threads": threads, "period": period, "span": span, "alignment": alignment}
        own["stride"] = max(groups, alike)
        return self._finish(groups, pitch, self._overflows(pitch), own, column_blocks, not written)

    def evaluation(self, at_once: int) -> Layout:
        slots, threads = self.planes * self.plan.n_slots, self.gpu.threads
        groups = self._groups(2 * slots)
        uses_workspace = self._overflows(slots + at_once * threads)
        pitch = slots + at_once * (threads // groups)
        return self._finish(groups, pitch, uses_workspace, {"period": threads // groups})

    def backward(self) -> Layout:
        terms, threads = self.plan.n_terms, self.gpu.threads
        # Every plane has partial sums in proportion to the panel.
        most = max(_PANEL_BYTES_PER_THREAD * threads // (self.itemsize * self.planes), 1)
        panel = min(most, terms)
        bound = self.planes * program.bound_plane(self.plan, panel) + panel + self.outputs
        uses_workspace = self._overflows(bound)
        most = _WORKSPACE_PANEL_PER_THREAD * threads if uses_workspace else most
        panel = _ceil(terms, _ceil(terms, most))
        tables, plane, phases = self.plan.derived(
            _upload_transpose, self.gpu, panel, uses_workspace
        )
        pitch = self.planes * plane + panel + self.outputs
        own = {"plane": plane, "panel": panel, "phases": phases}
        layout = self._finish(self._groups(pitch), pitch, uses_workspace, own)
        return layout._replace(transpose=tables)

    def _overflows(self, pitch: int) -> bool:
        return (pitch + _PADDING) * 4 * self.itemsize > self.gpu.shared_bytes

    def _groups(self, pitch: int, most: int = 2**31) -> int:
        """As many as fit, while leaving a tile for every multiprocessor."""
        room = min(_TILE_BYTES, self.gpu.shared_bytes // 2)
        fitting = room // ((pitch + _PADDING) * 4 * self.itemsize)
        available = self.rows // (4 * self.gpu.processors)
        return _power_of_two(min(most, fitting, available, self.gpu.threads))

    def _finish(
        self,
        groups: int,
        pitch: int,
        uses_workspace: bool,
        own: dict[str, int],
        column_blocks: int = 1,
        has_state: bool = False,
    ) -> Layout:
        gpu, plan = self.gpu, self.plan
        # With this remainder, the eight threads that load at once reach different banks.
        pitch += (max(8 // groups, 1) - pitch) % _PADDING
        if pitch >= 2**32:
            raise MemoryError(f"four rows need {4 * pitch:,} intermediate values, expected fewer")
        is_regular = len(plan.factors) == len(plan.inputs) * plan.factors[:, 1].max(initial=0)
        sizes = Sizes(
            rows=self.rows,
            threads=gpu.threads,
            terms=plan.n_terms,
            inputs=len(plan.inputs),
            factors=len(plan.factors) if is_regular else 0,
            slots=plan.n_slots,
            stages=len(plan.stages),
            is_gathered=len(plan.inputs) < plan.n_features,
            is_power=plan.options.family == "power",
            is_mapped=plan.options.domain is not None,
            groups=groups,
            stride=groups,
            pitch=pitch,
            plane=plan.n_slots,
            outputs=self.outputs,
        )._replace(**own)  # type: ignore[arg-type]
        tile_bytes = 4 * groups * pitch * self.itemsize
        bands, rest = divmod(self.rows, 4 * sizes.stride)
        blocks = bands * sizes.stride // groups + _ceil(min(rest, sizes.stride), groups)
        if uses_workspace or has_state:
            blocks = min(blocks, _ceil(gpu.processors * _BLOCKS_PER_PROCESSOR, column_blocks))
        if uses_workspace:
            affordable = _WORKSPACE_BYTES // (tile_bytes * column_blocks)
            blocks = min(blocks, max(affordable, 1))
        grid = min(blocks, 2**31 - 1), column_blocks
        if uses_workspace:
            return Layout(sizes, grid, 0, tile_bytes * blocks * column_blocks)
        return Layout(sizes, grid, tile_bytes, 0)
