"""Exact counts of terms. Each raises `OverflowError` as soon as it passes `MAX_DIGITS` digits."""

from collections.abc import Iterable

from polycore.terms.blocks import Block

MAX_DIGITS = 4000  # Python prints no more than 4,300
_MAX_COUNT = 10**MAX_DIGITS


def count_all(d: int, lowest: int, highest: int) -> int:
    """All the terms of d inputs with a degree from `lowest`, at least 1, to `highest`."""
    up_to_highest, below = (_binomials(d + p, min(d, p))[-1] for p in (highest, lowest - 1))
    return up_to_highest - below


def count_interactions(d: int, lowest: int, highest: int) -> int:
    """The terms that repeat no input. `highest` is at most d."""
    if lowest > highest:
        return 0
    choices = _binomials(d, min(highest, d - lowest, d // 2))
    return _total(choices[min(size, d - size)] for size in range(lowest, highest + 1))


def count_limited(d: int, lowest: int, highest: int, most_inputs: int) -> int:
    """The terms with at most `most_inputs` distinct inputs."""
    rows = (_binomials(n, most_inputs) for n in (d, highest, lowest - 1))
    by_size = zip(*rows, strict=True)
    return _total(choices * (up_to_highest - below) for choices, up_to_highest, below in by_size)


def count_blocks(d: int, blocks: Iterable[Block]) -> int:
    """The terms of blocks that list their patterns."""
    return _total(
        orderings * _binomials(d, size)[-1]
        for block in blocks
        for size, orderings in block.orderings().items()
    )


def _binomials(n: int, last: int) -> list[int]:
    """n choose 0, 1, ..., `last`."""
    row = [1]
    for k in range(last):
        row.append(_checked(row[-1] * (n - k) // (k + 1)))
    return row


def _total(counts: Iterable[int]) -> int:
    total = 0
    for count in counts:
        total = _checked(total + count)
    return total


def _checked(count: int) -> int:
    if count > _MAX_COUNT:
        raise OverflowError
    return count
