"""Lays out usage as bars, each beside its figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bedkeeper.contract.usage import FIGURES, UsageRow, figures_of
from bedkeeper_web.numbered_pages import NumberedPage

# So that a short lease in a long period does not look like none.
_NARROWEST = 0.5


@dataclass(frozen=True)
class Bar:
    name: str
    # In percent of the chart's width. The second begins where the first ends.
    ordinary: float
    maintenance: float
    figures: dict[str, str]


@dataclass(frozen=True)
class Chart:
    kind: str
    bars: list[Bar]
    # The utilisation at the chart's right edge. It is the same on every page.
    scale: float
    # The figures that some bar has, besides the utilisation.
    columns: list[str]
    part: NumberedPage[UsageRow]
    # Of all rows, on whichever page.
    count: int
    count_held: int
    mean: float


def chart_of(kind: str, rows: Sequence[UsageRow], part: NumberedPage[UsageRow]) -> Chart:
    scale = scale_for(max((row.utilisation for row in rows), default=0))
    bars = [_bar(row, scale) for row in part.rows]
    columns = [name for name in FIGURES[1:] if any(bar.figures[name] for bar in bars)]
    mean = sum(row.utilisation for row in rows) / max(len(rows), 1)
    return Chart(kind, bars, scale, columns, part, len(rows), sum(bool(row.held) for row in rows), mean)


def scale_for(highest: float) -> float:
    """The first of 1%, 2%, 5%, 10%, 20% and so on that is enough."""
    percent = max(round(100 * highest, 6), 1)
    power = 10.0 ** math.floor(math.log10(percent))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= percent) / 100


def _bar(row: UsageRow, scale: float) -> Bar:
    width = max(100 * row.utilisation / scale, _NARROWEST) if row.held else 0
    # A short one must not be rounded away.
    maintenance = max(width * (row.maintenance / row.held), 0.01) if row.maintenance else 0
    # An empty cell is quicker to read past than a zero, and takes no line on a phone.
    figures = {name: "" if text == "0" else text for name, text in figures_of(row).items()}
    return Bar(row.name, round(width - maintenance, 2), round(maintenance, 2), figures)
