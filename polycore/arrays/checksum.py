"""A checksum of rows that ignores their order, and notices any other change."""

import numpy as np

_IGNORED_BITS = 20  # a sum may be rounded differently each time that it is computed
_VALUES_IN_TILE = 2**15


def checksum(*parts: np.ndarray | None) -> int:
    """Sums a hash of each row of the (n, columns) parts side by side, so blocks' sums add up."""
    present = [part for part in parts if part is not None]
    width = sum(part.shape[1] for part in present)
    step, total = max(_VALUES_IN_TILE // width, 1), 0
    factors = _scrambled(_scrambled(np.arange(1, width + 1, dtype=np.uint64))) | 1
    for start in range(0, len(present[0]), step):
        columns = [part[start : start + step].T for part in present]
        bits = np.empty((width, columns[0].shape[1]), np.uint64)
        np.concatenate(columns, out=bits.view(np.float64), casting="unsafe")
        bits += 1 << (_IGNORED_BITS - 1)
        bits >>= _IGNORED_BITS
        # Without scrambling, the sum over rows would not notice values that changed rows.
        total += int((_scrambled(np.einsum("j,ji->i", factors, bits)) >> 16).sum())
    return total


def _scrambled(words: np.ndarray) -> np.ndarray:
    words = (words ^ (words >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> 29)
