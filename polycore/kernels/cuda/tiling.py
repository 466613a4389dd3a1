"""How a call is cut into tiles and blocks: the part of a launch that only depends on shapes.

The sizes were tuned on an H100. Tiles are small enough for several blocks to share a
multiprocessor, where they hide each other's barriers and loads.

Every layout is within the card's limits. A tile that shared memory cannot hold goes to a workspace
in global memory, blocks stride over the tiles so that the grid can be capped, and `loading` sees
that a block's registers fit.
"""

import math
from typing import NamedTuple

from polycore.kernels.cuda import program
from polycore.kernels.cuda.arguments import OUTPUTS_AT_ONCE, Sizes, SweepName, word_of
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.terms.plan import Plan

THREADS = 256  # in a usual block
_MOST_BLOCKS = 2**31 - 1, 2**16 - 1  # along the two axes of a grid, on every card
# The scratch memory of a call. With the temporary arrays that add up the sums, it is 128 MiB.
_WORKSPACE_BYTES, _SUMS_BYTES, TABLE_BYTES = 2**26, 2**25, 2**23

_TILE_BYTES = 56 * 1024  # so that four blocks share an H100's multiprocessor
_SECTOR = 32  # the bytes that global memory writes at once
# Outputs of a block. Wide rows and halves need more of them, and twice the threads, to pay for
# their slots and table entries.
_FEW_VALUES, _MANY_VALUES, _WIDE_ROW = 2**13, 2**15, 1024
# A panel of the cotangent, for each row. In shared memory a thread loads it in one round, and in
# the workspace it is as wide as is useful, since each panel costs two barriers.
_PANEL_BYTES, _WORKSPACE_PANEL_COLUMNS = 20 * THREADS, 128 * THREADS
_BLOCKS_PER_PROCESSOR = 4  # where each block needs global memory of its own
_RESIDENT_BLOCKS = 8  # the most that a multiprocessor runs at once
_PADDING = 8  # the most quads added to a group's memory


def most_threads(sweep: SweepName) -> int:
    """The largest block that a sweep is ever launched with."""
    return 2 * THREADS if sweep == "expand" else THREADS


class BlockLayout(NamedTuple):
    sizes: Sizes
    grid: tuple[int, int]  # blocks along the rows, and along the columns
    shared_bytes: int  # of a block
    workspace_bytes: int  # of all blocks
    transpose: Upload | None = None

    def in_few_blocks(self, gpu: Gpu) -> "BlockLayout":
        """Just enough to fill the card, so that a kernel with nothing to do ends soon."""
        blocks, column_blocks = self.grid
        most = _ceil(gpu.processors * _RESIDENT_BLOCKS, column_blocks)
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
    return Upload(gpu, tables), plane, len(tables["phases"])


class Tiling(NamedTuple):
    gpu: Gpu
    plan: Plan
    rows: int
    is_specialized: bool  # the sizes will be a kernel's constants, and so must ignore the rows
    stored_size: int  # of the arrays' items
    itemsize: int  # of the arithmetic
    outputs: int  # of an evaluation
    planes: int  # one for each subset of the directions

    def of(self, sweep: SweepName) -> BlockLayout:
        if sweep == "expand":
            return self._expansion()
        if sweep == "weight_gradient":
            return self._running_sums(self.outputs * self.stored_size)
        if sweep == "moments":
            return self._running_sums(4 * 8)
        if sweep in OUTPUTS_AT_ONCE:
            return self._evaluation(OUTPUTS_AT_ONCE[sweep])
        return self._backward()

    def _expansion(self) -> BlockLayout:
        pitch, terms = self.planes * self.plan.n_slots, self.plan.n_terms
        is_roomy = self.stored_size == 2 or terms > _WIDE_ROW
        values = _MANY_VALUES if is_roomy else _FEW_VALUES
        threads = most_threads("expand") if is_roomy else THREADS
        groups = self._groups(pitch, values // (2 * terms))
        # Rows that are this far apart start at the same place within a sector.
        in_sector = _SECTOR // self.stored_size
        alike = in_sector // math.gcd(in_sector, terms)
        period = min(groups, max(2 * _power_of_two(threads // terms), alike))
        column_blocks = self._column_blocks(pitch, values)
        span = _ceil(period * terms + program.WARP - 1, column_blocks * program.WARP) * program.WARP
        own = {"threads": threads, "period": period, "span": span, "alignment": program.WARP}
        own["stride"] = max(groups, alike)
        return self._finish(groups, pitch, self._overflows(pitch), own, column_blocks)

    def _running_sums(self, bytes_per_term: int) -> BlockLayout:
        """Each block of rows has `period` sets of sums, so the scratch memory limits their number.

        Where it leaves too few to fill the card, more blocks share the columns.
        """
        pitch, terms = self.planes * self.plan.n_slots + self.outputs, self.plan.n_terms
        groups = self._groups(pitch, _MANY_VALUES // (2 * terms))
        period = min(groups, 2 * _power_of_two(THREADS // terms))
        affordable = max(_SUMS_BYTES // (period * terms * bytes_per_term), 1)
        wanted = min(self.gpu.processors * _BLOCKS_PER_PROCESSOR, self._most_tiles(pitch))
        sharing = min(wanted // affordable, terms // THREADS)
        column_blocks = max(self._column_blocks(pitch, _MANY_VALUES), sharing)
        own = {"period": period, "span": _ceil(period * terms, column_blocks), "alignment": 1}
        most_blocks = min(affordable, _ceil(wanted, column_blocks))
        return self._finish(groups, pitch, self._overflows(pitch), own, column_blocks, most_blocks)

    def _evaluation(self, at_once: int) -> BlockLayout:
        slots = self.planes * self.plan.n_slots
        groups = self._groups(2 * slots)  # which leaves room for each thread's partial sums
        uses_workspace = self._overflows(slots + at_once * THREADS)
        pitch = slots + at_once * (THREADS // groups)
        return self._finish(groups, pitch, uses_workspace, {"period": THREADS // groups})

    def _backward(self) -> BlockLayout:
        terms = self.plan.n_terms
        # Every plane has partial sums in proportion to the panel, so more planes narrow it.
        widest = _PANEL_BYTES // (self.itemsize * self.planes)
        panel = min(widest, terms)
        bound = self.planes * program.bound_plane(self.plan, panel) + panel + self.outputs
        uses_workspace = self._overflows(bound)
        widest = _WORKSPACE_PANEL_COLUMNS // self.planes if uses_workspace else widest
        panel = _ceil(terms, _ceil(terms, widest))
        tables, plane, phases = self.plan.derived(
            _upload_transpose, self.gpu, panel, uses_workspace
        )
        pitch = self.planes * plane + panel + self.outputs
        own = {"plane": plane, "panel": panel, "phases": phases}
        layout = self._finish(self._groups(pitch), pitch, uses_workspace, own)
        return layout._replace(transpose=tables)

    def _group_bytes(self, pitch: int) -> int:
        return (pitch + _PADDING) * 4 * self.itemsize

    def _overflows(self, pitch: int) -> bool:
        return self._group_bytes(pitch) > self.gpu.shared_bytes

    def _most_tiles(self, pitch: int) -> int:
        """How many tiles of one group may be in use at once. Only the workspace limits that."""
        if not self._overflows(pitch):
            return _MOST_BLOCKS[0]
        return max(_WORKSPACE_BYTES // self._group_bytes(pitch), 1)

    def _column_blocks(self, pitch: int, values: int) -> int:
        """Each block fills all the slots again, so it takes several times as many columns."""
        wanted = self.plan.n_terms // max(8 * self.plan.n_slots, values // 4)
        return max(min(wanted, self._most_tiles(pitch), _MOST_BLOCKS[1]), 1)

    def _groups(self, pitch: int, most: int = THREADS) -> int:
        """As many as fit, while leaving a tile for every multiprocessor."""
        room = min(_TILE_BYTES, self.gpu.shared_bytes // 2)
        if not self.is_specialized:
            most = min(most, self.rows // (4 * self.gpu.processors))
        return _power_of_two(min(most, room // self._group_bytes(pitch), THREADS))

    def _finish(
        self,
        groups: int,
        pitch: int,
        uses_workspace: bool,
        own: dict[str, int],
        column_blocks: int = 1,
        most_blocks: int = _MOST_BLOCKS[0],
    ) -> BlockLayout:
        """Adds what all sweeps share to the sizes that are a sweep's `own`."""
        plan = self.plan
        # With this remainder, the eight threads that load at once reach different banks.
        pitch += (max(8 // groups, 1) - pitch) % _PADDING
        if pitch >= 2**32:
            raise MemoryError(f"four rows need {4 * pitch:,} intermediate values, expected fewer")
        is_regular = len(plan.factors) == len(plan.inputs) * plan.factors[:, 1].max(initial=0)
        sizes = Sizes(
            rows=self.rows,
            threads=THREADS,
            terms=plan.n_terms,
            features=plan.n_features,
            inputs=len(plan.inputs),
            factors=len(plan.factors) if is_regular else 0,
            slots=plan.n_slots,
            stages=len(plan.stages),
            is_power=plan.options.family == "power",
            groups=groups,
            stride=groups,
            pitch=pitch,
            plane=plan.n_slots,
            outputs=self.outputs,
        )._replace(**own)  # type: ignore[arg-type]
        tile_bytes = 4 * groups * pitch * self.itemsize
        bands, rest = divmod(self.rows, 4 * sizes.stride)
        tiles = bands * sizes.stride // groups + _ceil(min(rest, sizes.stride), groups)
        blocks = min(tiles, most_blocks)
        if not uses_workspace:
            return BlockLayout(sizes, (blocks, column_blocks), tile_bytes, 0)
        wanted = _ceil(self.gpu.processors * _BLOCKS_PER_PROCESSOR, column_blocks)
        affordable = max(_WORKSPACE_BYTES // (tile_bytes * column_blocks), 1)
        blocks = min(blocks, wanted, affordable)
        return BlockLayout(sizes, (blocks, column_blocks), 0, tile_bytes * blocks * column_blocks)
