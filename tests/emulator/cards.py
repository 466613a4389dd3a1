"""The cards that the emulator offers. A card's device index is its place in `CARDS`.

Capabilities and shared memory are those of the CUDA Programming Guide's table of limits.
"""

from typing import NamedTuple


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that a block can opt in to


REAL_CARDS = {
    "T4": Card((7, 5), 40, 64 * 1024),
    "A100": Card((8, 0), 108, 163 * 1024),
    "RTX 3090": Card((8, 6), 82, 99 * 1024),
    "L4": Card((8, 9), 58, 99 * 1024),
    "H100": Card((9, 0), 132, 227 * 1024),
    "RTX 5090": Card((12, 0), 170, 99 * 1024),
}
CARDS = {
    # With one multiprocessor, a few rows are enough for tall tiles, and for several to a block.
    "small": REAL_CARDS["H100"]._replace(processors=1),
    # No tile fits in its shared memory, as none of a very wide basis does on a real card.
    "cramped": Card((9, 0), 1, 16),
    "too old": Card((3, 0), 8, 48 * 1024),
    **REAL_CARDS,
}
