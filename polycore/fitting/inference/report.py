"""A fit's summary: its figures, laid out as text or as HTML."""

import html
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polycore.fitting.inference.uncertainty import Uncertainty, Undefined
from polycore.fitting.model.raw import RawPolynomial

UNIDENTIFIABLE = (
    "The data do not settle every term. Those that are not identifiable have no standard error, "
    "and the others' assume that terms which only repeat lower degrees are 0."
)
_EXACT = "The residuals are only rounding, so there is no noise to test against."
CANCELS = "The terms cancel too far for these estimates to reproduce the predictions in float64."


class SummaryTable(NamedTuple):
    """Rows of a label and figures. An undefined figure is None."""

    columns: tuple[str, ...]
    rows: list[tuple]

    def cells(self) -> list[list[str]]:
        """The headings, then the rows."""
        return [list(self.columns), *([_text(value) for value in row] for row in self.rows)]


class Section(NamedTuple):
    """One target's part of a summary."""

    target: str
    terms: SummaryTable
    fit: SummaryTable
    degrees: SummaryTable
    notes: list[str]

    @property
    def tables(self) -> list[SummaryTable]:
        return [table for table in (self.terms, self.fit, self.degrees) if table.rows]


class Report:
    """What `summary()` returns. Print it, or let a notebook show it.

    Attributes:
        sections: for each target, the tables `terms`, `fit` and `degrees`, each with `columns` and
            `rows`, and `notes` on what is undefined.
    """

    def __init__(self, sections: list[Section]) -> None:
        self.sections = sections

    def __repr__(self) -> str:
        return "\n\n".join(
            part
            for section in self.sections
            for part in (section.target, *map(_as_text, section.tables), *section.notes)
            if part
        )

    def _repr_html_(self) -> str:
        return "\n".join(
            part
            for section in self.sections
            for part in (
                _tags("h4", [section.target] if section.target else []),
                *map(_as_html, section.tables),
                _tags("p", section.notes),
            )
            if part
        )


def summarize(
    raw: RawPolynomial, names: list[str], targets: list[str], source: Uncertainty | Undefined
) -> Report:
    """`source` has the figures, or the reason why there are none."""
    return Report(list(_sections(raw, names, targets, source)))


def _sections(
    raw: RawPolynomial, names: list[str], targets: list[str], source: Uncertainty | Undefined
) -> Iterator[Section]:
    by_term = np.full((3, *raw.coef.shape), np.nan)
    of_fit: list[np.ndarray] = []
    tests, is_exact = None, np.zeros(len(targets), bool)
    notes = [] if raw.is_faithful else [CANCELS]
    try:
        if isinstance(source, Undefined):
            raise source
        statistics, each = source.statistics, np.ones(len(targets), int)
        of_fit = [
            statistics.n_rows * each,
            statistics.freedom * each,
            source.r_squared,
            np.nan * each,
        ]
        of_fit[-1], tests = source.residual_std, source.degree_tests()
        by_term[:], is_exact = (source.stderr, *source.term_tests()), statistics.is_exact
        notes += [UNIDENTIFIABLE] * (not source.is_identifiable.all())
    except Undefined as reason:
        notes.append(f"No standard errors: {reason}")
    for at, target in enumerate(targets):
        labels = ["rows", "residual freedom", "R²", "residual deviation"][: len(of_fit)]
        added = () if tests is None else (tests.degrees, tests.counts, tests.f[at], tests.p[at])
        yield Section(
            target,
            _table(
                ("term", "estimate", "std error", "t", "p"), names, raw.coef[at], *by_term[:, at]
            ),
            _table(("fit", "value"), labels, [figure[at].item() for figure in of_fit]),
            _table(("degree", "terms added", "F", "p"), *added),
            notes + [_EXACT] * bool(is_exact[at]),
        )


def _table(headings: tuple[str, ...], *columns: np.ndarray | list) -> SummaryTable:
    lists = (column if isinstance(column, list) else column.tolist() for column in columns)
    rows = zip(*lists, strict=True)
    return SummaryTable(
        headings, [tuple(cell if cell == cell else None for cell in row) for row in rows]
    )


def _text(value: str | float | None) -> str:
    return "-" if value is None else _digits(value) if isinstance(value, float) else str(value)


def _digits(value: float) -> str:
    """An R² just below 1 must not read as 1."""
    return f"{value:.{12 if 0.999999 < value < 1 else 6}g}"


def _as_text(table: SummaryTable) -> str:
    # Many code pages, which a pipe on Windows uses, lack this character.
    cells = [[cell.replace("R²", "R^2") for cell in row] for row in table.cells()]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, figures, others)])
        for label, *figures in cells
    )


def _as_html(table: SummaryTable) -> str:
    headings, *rows = table.cells()
    body = "".join(f"<tr>{_tags('td', row)}</tr>" for row in rows)
    return f"<table><thead><tr>{_tags('th', headings)}</tr></thead><tbody>{body}</tbody></table>"


def _tags(name: str, texts: list[str]) -> str:
    return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)
