"""Rows of metrics as line charts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from agentrl.render.markup import macros, number

Rows = Sequence[Mapping[str, Any]]
Points = Sequence[Sequence[float]]
Links = Callable[[str, str], tuple[str, str]]
"""Given a run and a metric, the URLs of its points and of its episodes."""

COLOURS = ("#3b82f6", "#f0782b", "#18a67c", "#d9509b", "#9068e8", "#c29a0c", "#1aa8c9", "#8b909a")
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
GOLDEN_ANGLE = 137.5
LEFT, RIGHT, TOP, BOTTOM = 50, 388, 10, 184
"""The edges of the plot, in a chart of 400 by 210."""
MAX_POINTS = 120
"""A longer line shows the means of neighbouring points, over a band from their least to their greatest."""

CHARTS = {
    "Reward": "reward",
    "Held-out reward": "eval_reward",
    "Held-out loss": "eval_loss",
    "Loss on data": "data_loss",
    "Groups whose rewards differ": "informative_groups",
    "Episodes failed or left out": "failed_episodes",
    "KL to the reference": "kl",
    "KL to the teacher": "teacher_kl",
    "Entropy": "entropy",
    "Sampled tokens per episode": "sampled_tokens/episodes",
    "Tokens per episode": "tokens/episodes",
    "Turns per episode": "turns",
    "Tool errors per episode": "tool_errors",
    "Seconds per step": "step_seconds",
}


class Pen(NamedTuple):
    colour: str
    dashes: str


@dataclass(frozen=True)
class Line:
    label: str
    pen: Pen
    points: np.ndarray
    """A row for each step, in order: the step and the value."""
    band: Points = ()
    """The corners of a polygon around the line."""
    links: tuple[str, str] | None = None
    spans: Sequence[str] = ()
    """If the points are means, the steps that each is over."""


@dataclass(frozen=True)
class Plot:
    """Turns steps and values into coordinates."""

    first: float
    last: float
    levels: list[float]
    """The round values that get a grid line. The lowest and the highest are the plot's edges."""

    def x(self, step: float) -> float:
        return round(LEFT + (step - self.first) / (self.last - self.first) * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (value - self.levels[0]) / (self.levels[-1] - self.levels[0]) * (BOTTOM - TOP), 1)

    def path(self, points: Points) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in points)


def curves_html(runs: Mapping[str, Rows], *, everything: bool = False, links: Links | None = None) -> Markup:
    """A chart for each usual metric that some run has, or for all of them."""
    names = {run: dict.fromkeys(chain.from_iterable(rows)) for run, rows in runs.items()}

    def line(run: str, name: str, label: str, index: int) -> Line:
        rows = runs[run] if name.removesuffix("/episodes") in names[run] else []
        interval = _columns(rows if f"{name}_low" in names[run] else [], "step", f"{name}_low", f"{name}_high")
        return Line(label, pen_of(index), points_of(rows, name), _outline(interval), links and links(run, name))

    known = dict.fromkeys(chain.from_iterable(names.values()))
    stages = [name for name in known if name.startswith("seconds/")]
    charts = CHARTS | {name: name for name in sorted(known) if name.startswith(("role/", "eval_role/"))}
    if everything:
        charts |= {name: name for name in sorted(known.keys() - {"step", *stages, *CHARTS.values()})}
    figures = []
    for title, name in charts.items():
        lines = [line(run, name, run, index) for index, run in enumerate(runs)]
        figures.append(_chart(title, lines, legend=len(runs) > 1))
    for run in runs:
        lines = [line(run, name, name.removeprefix("seconds/"), index) for index, name in enumerate(stages)]
        figures.append(
            _chart(f"Seconds per stage: {run}" if len(runs) > 1 else "Seconds per stage", lines, legend=True)
        )
    return Markup('<div class="charts">{}</div>').format(Markup().join(figures)) if any(figures) else Markup()


def chart_html(title: str, lines: Mapping[str, Iterable[tuple[float, Any]]]) -> Markup:
    """One chart. It is empty if no line has a finite point."""
    drawn = [
        Line(label, pen_of(index), points_of([{"step": step, "value": value} for step, value in points], "value"))
        for index, (label, points) in enumerate(lines.items())
    ]
    return _chart(title, drawn, legend=len(lines) > 1)


def pen_of(index: int) -> Pen:
    """No two are alike. Past the palette, colours come close to each other, so the dashes differ too."""
    lap = index // len(COLOURS)
    colour = f"hsl({index * GOLDEN_ANGLE % 360:g} 60% 50%)" if lap else COLOURS[index]
    return Pen(colour, DASHES[lap % len(DASHES)])


def points_of(rows: Rows, name: str) -> np.ndarray:
    """A row for each step that has the metric: the step and the value."""
    if not name.endswith("tokens/episodes"):
        return _columns(rows, "step", name)
    steps, totals, counts = _columns(rows, "step", name.removesuffix("/episodes"), "episodes").T
    return np.column_stack([steps, totals / np.maximum(counts, 1)])[counts > 0]


def _columns(rows: Rows, *names: str) -> np.ndarray:
    """The rows in which all these are finite numbers, sorted by the first."""
    table = np.column_stack([_numbers([row.get(name) for row in rows]) for name in names])
    table = table[(abs(table) < 1e300).all(axis=1)]  # the bound leaves room to subtract and round them
    return table[table[:, 0].argsort(kind="stable")]


def _numbers(values: list[Any]) -> np.ndarray:
    if not {float, int, type(None)}.issuperset(map(type, values)):
        values = [value if isinstance(value, int | float) else None for value in values]
    return np.array(values, float)


def _outline(band: np.ndarray) -> Points:
    """The corners of a band, from each step's low and high: along its lower edge, and back along its upper one."""
    return band[:, :2].tolist() + band[::-1, ::2].tolist()


def _thinned(line: Line, width: int) -> Line:
    """A long line as the means over `width` steps. All the lines of a chart use one width, so that they line up."""
    if len(line.points) <= MAX_POINTS:
        return line
    steps, values = line.points.T
    _, starts, counts = np.unique(np.ceil(steps / width), return_index=True, return_counts=True)
    firsts, lasts = steps[starts], steps[starts + counts - 1]
    middles = (firsts + lasts) / 2
    band = np.column_stack([middles, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
    means = np.column_stack([middles, np.add.reduceat(values, starts) / counts])
    spans = [f"mean of steps {first:,.0f} to {last:,.0f}" for first, last in zip(firsts, lasts, strict=True)]
    return replace(line, points=means, band=_outline(band), spans=spans)


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """Round values, from at or below `low` to at or above `high`."""
    if high - low <= abs(high) / 200 + 1e-300 and not smallest:  # labels have too few digits to tell these apart
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low = low - margin if low else 0
        high += margin
    rough = max((high - low) / 5, smallest)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _chart(title: str, lines: Sequence[Line], legend: bool) -> Markup:
    if not (lines := [line for line in lines if len(line.points)]):
        return Markup()
    latest = [float(line.points[-1, 1]) for line in lines]
    first = min(float(line.points[0, 0]) for line in lines)
    first = 0 if 0 < first <= 1 else first
    last = max(first + 1, *(float(line.points[-1, 0]) for line in lines))
    width = math.ceil((last - first) / MAX_POINTS)
    lines = [_thinned(line, width) for line in lines]
    values = [value for line in lines for _, value in (*line.points.tolist(), *line.band)]
    plot = Plot(first, last, _ticks(min(values), max(values), 0))
    return macros("chart.html").chart(
        title=title,
        lines=list(zip(lines, latest, strict=True)),
        plot=plot,
        steps=[step for step in _ticks(first, last, 1) if first <= step <= last],
        averaged=width if any(line.spans for line in lines) else None,
        tips=[] if lines[0].links else _tips(lines, plot),  # the viewer's script reads out every step instead
        legend=legend,
        box={"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
    )


def _tips(lines: Sequence[Line], plot: Plot) -> Iterator[tuple[float, float, str]]:
    """Strips that cover the chart: where each starts, its width, and the values that its tooltip gives."""
    texts = defaultdict(list)
    for line in lines:
        for at, (step, value) in enumerate(line.points.tolist()):
            where = line.spans[at] if line.spans else f"step {number(step)}"
            texts[step].append(f"{line.label}, {where}: {number(value)}")
    steps = sorted(texts)
    edges = [LEFT, *((plot.x(a) + plot.x(b)) / 2 for a, b in pairwise(steps)), RIGHT]
    for step, (left, right) in zip(steps, pairwise(edges), strict=True):
        yield round(left, 1), round(right - left, 1), "\n".join(texts[step])
