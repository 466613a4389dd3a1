"""How a call is cut into tiles and blocks: the part of a launch that only depends on shapes."""

from typing import Any, NamedTuple

from polycore.kernels.cuda import program
from polycore.kernels.cuda.tiles import Sizes
from polycore.plan import Plan

# Tuned on an H100. A tile this small leaves room for several blocks on a multiprocessor, which
# hide each other's barriers and loads.
TUNE = dict(tile=28 * 1024, values=2**14, period=8, back=56 * 1024, panel=2048)
_WIDE_PANEL = 2**15
_BLOCKS_PER_PROCESSOR = 4  # where each block needs global memory of its own
_WORKSPACE_BYTES = 2**27


class Layout(NamedTuple):
    sizes: Sizes
    grid: tuple[int, int]
    is_wide: bool  # a tile is too large for shared memory, and lives in a global workspace
    tile_values: int


def _power_of_two(at_most: int) -> int:
    return 1 << (max(at_most, 1).bit_length() - 1)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _groups(gpu: Any, rows: int, most: int) -> int:
    """No more than leaves a tile for every multiprocessor."""
    return _power_of_two(min(most, gpu.threads, rows // (4 * gpu.processors)))


def _finish(
    gpu: Any, plan: Plan, rows: int, itemsize: int, is_wide: bool, has_state: bool, **own: int
) -> Layout:
    # With this remainder, the eight threads that load at once reach different banks.
    own["pitch"] += (max(8 // own["groups"], 1) - own["pitch"]) % 8
    column_blocks = own.pop("column_blocks", 1)
    tile_values = 4 * own["groups"] * own["pitch"]
    blocks = min(_ceil(rows, 4 * own["groups"]), 2**31 - 1)
    if is_wide or has_state:
        blocks = min(blocks, _ceil(gpu.processors * _BLOCKS_PER_PROCESSOR, column_blocks))
    if is_wide:
        blocks = min(blocks, max(_WORKSPACE_BYTES // (tile_values * itemsize * column_blocks), 1))
    sizes = dict.fromkeys(Sizes._fields, 0) | own
    sizes |= {"rows": rows, "terms": plan.n_terms, "inputs": len(plan.inputs)}
    sizes |= {"slots": plan.n_slots, "stages": len(plan.stages)}
    sizes["is_mapped"] = plan.options.domain is not None
    return Layout(Sizes(**sizes), (blocks, column_blocks), is_wide, tile_values)


def _overflows(gpu: Any, quads: int, itemsize: int) -> bool:
    return (quads + 8) * 4 * itemsize > gpu.shared_bytes


def by_column(
    gpu: Any, plan: Plan, rows: int, itemsize: int, slot_sets: int, count: int, has_state: bool
) -> Layout:
    pitch = slot_sets * plan.n_slots + count
    is_wide = _overflows(gpu, pitch, itemsize)
    # Each block fills all the slots again, so it takes at least as many columns.
    fewest = max(4 * plan.n_slots, 4 * gpu.threads)
    wanted = max(TUNE["values"] // (4 * max(min(plan.n_terms, fewest), 1)), 1)
    groups = _groups(
        gpu, rows, min(TUNE["tile"] * slot_sets // (4 * itemsize * (pitch + 8)), 2 * wanted)
    )
    groups = 1 if is_wide else groups
    columns = max(fewest, TUNE["values"] // (4 * groups))
    column_blocks = min(max(plan.n_terms // columns, 1), 2**15)
    columns = _ceil(_ceil(plan.n_terms, column_blocks), program.WARP) * program.WARP
    columns = min(columns, plan.n_terms)
    # Enough periods to occupy every thread several times over.
    period = min(groups, _power_of_two(2 * TUNE["period"] * gpu.threads // columns))
    if has_state:
        period = min(groups, _ceil(gpu.threads, columns))
    return _finish(
        gpu, plan, rows, itemsize, is_wide, has_state,
        groups=groups, pitch=pitch, period=period, columns=columns, count=count,
        column_blocks=_ceil(plan.n_terms, columns),
    )  # fmt: skip


def evaluation(gpu: Any, plan: Plan, rows: int, itemsize: int, count: int, at_once: int) -> Layout:
    is_wide = _overflows(gpu, plan.n_slots + at_once * gpu.threads, itemsize)
    groups = _groups(gpu, rows, TUNE["tile"] // (4 * itemsize * (plan.n_slots + 8)))
    groups = 1 if is_wide else groups
    period = gpu.threads // groups
    pitch = plan.n_slots + at_once * period
    return _finish(
        gpu, plan, rows, itemsize, is_wide, False,
        groups=groups, pitch=pitch, period=period, count=count,
    )  # fmt: skip


def panel_of(gpu: Any, plan: Plan, itemsize: int, extra: int) -> tuple[int, bool]:
    """The columns of the gradient that the backward sweep holds at once, and `is_wide`."""

    def even(most: int) -> int:
        return _ceil(plan.n_terms, _ceil(plan.n_terms, most))

    panel = even(min(TUNE["panel"] * 4 // itemsize, 8 * gpu.threads))
    is_wide = _overflows(gpu, program.transposed_size(plan, panel) + extra, itemsize)
    # Narrow tables count their entries in 28 bits.
    is_wide |= plan.n_terms > 2**24
    return (even(_WIDE_PANEL * gpu.threads // 256) if is_wide else panel), is_wide


def backward(
    gpu: Any, plan: Plan, rows: int, itemsize: int, is_wide: bool, pitch: int, **own: int
) -> Layout:
    most = min(TUNE["back"], gpu.shared_bytes) // (4 * itemsize * (pitch + 8))
    groups = 1 if is_wide else _groups(gpu, rows, most)
    return _finish(gpu, plan, rows, itemsize, is_wide, False, groups=groups, pitch=pitch, **own)
