"""Blocks: the sets of terms of one degree that a basis is built from.

A block holds a term whichever inputs carry its exponents. So the terms that start with one factor
are that factor times a smaller block, over the later inputs.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from math import factorial, prod
from typing import NamedTuple

MAX_PATTERNS = 100_000
_TIE = 1 + 1e-12  # rounding must not drop a term that lies on the bound, as in 2 √2 <= √8

Pattern = tuple[int, ...]  # a term's exponents, largest first


class Block(NamedTuple):
    degree: int
    most_inputs: int
    patterns: frozenset[Pattern] | None = None  # None allows all of them

    @staticmethod
    def of(patterns: list[Pattern]) -> "Block":
        """The block of these patterns, which have one degree."""
        degree, most_inputs = sum(patterns[0]), max(map(len, patterns))
        return Block(degree, most_inputs, frozenset(patterns) if most_inputs > 1 else None)

    def rests(self, interaction_only: bool = False) -> dict[int, "Block"]:
        """What can follow a first factor, by that factor's exponent, in the order of the terms."""
        if self.patterns is None:
            lowest = self.degree if self.most_inputs == 1 else 1
            exponents = [1] if interaction_only else range(self.degree, lowest - 1, -1)
            return {
                e: Block(self.degree - e, min(self.most_inputs - 1, self.degree - e))
                for e in exponents
            }
        endings = defaultdict(list)
        for pattern in self.patterns:
            for exponent in set(pattern):
                at = pattern.index(exponent)
                endings[exponent].append(pattern[:at] + pattern[at + 1 :])
        return {e: Block.of(endings[e]) for e in sorted(endings, reverse=True)}

    def orderings(self) -> Counter[int]:
        """How many terms hold exactly 1, 2, ... given inputs, in a block made by `of`."""
        counts: Counter[int] = Counter()
        for pattern in self.patterns or [(self.degree,) if self.degree else ()]:
            repeats = (factorial(pattern.count(exponent)) for exponent in set(pattern))
            counts[len(pattern)] += factorial(len(pattern)) // prod(repeats)
        return counts


def q_norm_bound(degree: int, q_norm: float) -> float:
    """The most that `sum(exponent**q_norm)` may be."""
    return float(degree**q_norm * _TIE)


@lru_cache(maxsize=32)
def q_norm_blocks(highest: int, q_norm: float, most_inputs: int) -> tuple[Block, ...]:
    """The blocks of degrees 1 to `highest`. Only the patterns that are kept are ever listed."""
    by_degree, n_patterns = defaultdict(list), 0
    unfinished: list[tuple[Pattern, float]] = [((), q_norm_bound(highest, q_norm))]
    for pattern, room in unfinished:
        if len(pattern) == most_inputs:
            continue
        degree = sum(pattern)
        for exponent in range(1, min((*pattern[-1:], highest - degree)) + 1):
            if exponent**q_norm > room:
                break
            unfinished.append(((*pattern, exponent), room - exponent**q_norm))
            by_degree[degree + exponent].append(unfinished[-1][0])
            n_patterns += 1
            if n_patterns > MAX_PATTERNS:
                raise ValueError(
                    f"degree {highest:,} with q_norm={q_norm} keeps more than {MAX_PATTERNS:,} "
                    "patterns of exponents, which is the limit; lower either, or set "
                    "max_interaction"
                )
    return tuple(Block.of(by_degree[degree]) for degree in sorted(by_degree))
