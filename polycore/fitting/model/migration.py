"""A stored model of format 1 or 2, rewritten as one of format 3."""

from typing import Any

import numpy as np

from polycore.fitting.model.decimals import Wide

_UNCHANGED = "n_rows", "weight_unit", "residual_norm", "is_exact", "degrees", "components", "error"


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 lacks the keys "wide", "row_sizes" and "evidence"."""
    if state["format"] >= 3:
        return state
    evidence = state.get("evidence")
    return state | {
        "terms": None,
        "residual_rms": None,
        "wide": _wide(state.get("wide")),
        "row_sizes": state.get("row_sizes"),
        "statistics": evidence and _statistics(evidence),
    }


def _statistics(evidence: dict[str, Any]) -> dict[str, Any]:
    inverse = None
    if evidence["directions"]:
        shape, bits, high, low, wide = evidence["directions"]
        inverse = shape, bits, high, low, _wide(wide), np.full(shape[1], low is not None)
    return {name: evidence[name] for name in _UNCHANGED} | {
        "constant": None,
        "is_fitted": evidence["is_settled"],
        "null_vector": None,
        "inverse": inverse,
    }


def _wide(stored: tuple[np.ndarray, int] | None) -> tuple[np.ndarray, int] | None:
    """Format 2 held the Decimal objects themselves."""
    return None if stored is None else Wide(*stored).stored()
