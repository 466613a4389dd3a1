"""Names for terms: scikit-learn's, with brackets only where those would collide or mislead."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from polycore.terms.families import Family, recurrence_of

Factors = Sequence[tuple[int, int]]  # (input, exponent) pairs


def input_names(names: Iterable[object] | None, n_features: int) -> list[str]:
    """The inputs' distinct names as text, or x0, x1, ... if none are given."""
    if names is None:
        return [f"x{column}" for column in range(n_features)]
    if isinstance(names, str):
        raise TypeError(f"names must be a list of {n_features} names, got the string {names!r}")
    texts = [str(name) for name in names]
    if len(texts) != n_features:
        raise ValueError(f"names has {len(texts)} entries, expected {n_features}: one per input")
    name, count = Counter(texts).most_common(1)[0]
    if count > 1:
        raise ValueError(f"names has {name!r} {count} times, expected distinct names")
    return texts


def term_names(terms: Sequence[Factors], inputs: list[str], family: Family) -> list[str]:
    """One distinct name for each term."""
    symbol = recurrence_of(family).symbol
    if symbol:
        return [" ".join(f"{symbol}{e}({inputs[j]})" for j, e in term) or "1" for term in terms]

    known = set(inputs)
    labels = [f"({name})" if _reads_as_product(name, known) else name for name in inputs]
    while True:
        # Beside another factor or under a power, a name's own ^ would read as ours.
        inner = [
            f"({name})" if "^" in name and label == name else label
            for name, label in zip(inputs, labels, strict=True)
        ]
        names = [_product_name(term, labels, inner) for term in terms]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        colliding = {
            j for term, name in zip(terms, names, strict=True) if counts[name] > 1 for j, _ in term
        }
        # One at a time: the longest name is the likeliest to be spelling out the others.
        culprit = max(sorted(colliding), key=lambda j: len(labels[j]))
        labels[culprit] = f"({labels[culprit]})"


def _product_name(term: Factors, alone: list[str], inner: list[str]) -> str:
    if len(term) == 1 and term[0][1] == 1:
        return alone[term[0][0]]
    return " ".join(inner[j] if e == 1 else f"{inner[j]}^{e}" for j, e in term) or "1"


def _reads_as_product(name: str, known: set[str]) -> bool:
    words = [re.sub(r"\^\d+$", "", word) for word in name.split(" ")]
    return words != [name] and known.issuperset(words)
