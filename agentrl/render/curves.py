"""Rows of metrics as line charts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

from markupsafe import Markup

from agentrl.render.markup import macros, number

Rows = Sequence[Mapping[str, Any]]
Points = Sequence[tuple[float, float]]
Link = Callable[[str, str, float], str]
"""Where a click leads, given the run, the metric and the step."""

COLOURS = ("#3b82f6", "#f0782b", "#18a67c", "#d9509b", "#9068e8", "#c29a0c", "#1aa8c9", "#8b909a")
LEFT, RIGHT, TOP, BOTTOM = 50, 388, 10, 184
"""The edges of the plot, in a chart of 400 by 210."""
MAX_POINTS = 120
"""A longer line shows the means of neighbouring points, over a band from their least to their greatest."""

CHARTS = {
    "Reward": "reward",
    "Held-out reward": "eval_reward",
    "Held-out loss": "eval_loss",
    "Loss on data": "data_loss",
    "KL to the reference": "kl",
    "KL to the teacher": "teacher_kl",
    "Entropy": "entropy",
    "Sampled tokens per episode": "sampled_tokens/episodes",
    "Tokens per episode": "tokens/episodes",
    "Turns per episode": "turns",
    "Tool errors per episode": "tool_errors",
    "Seconds per step": "step_seconds",
}


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    points: Points
    band: Points = ()
    """The corners of a polygon around the line."""
    link: Callable[[float], str] | None = None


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


def curves_html(runs: Mapping[str, Rows], *, everything: bool = False, link: Link | None = None) -> Markup:
    """A chart for each usual metric that some run has, or for all of them."""

    def line(run: str, name: str, label: str, index: int) -> Line:
        return Line(label, colour_of(index), *_series(runs[run], name), link and partial(link, run, name))

    names = dict.fromkeys(name for rows in runs.values() for row in rows for name in row)
    stages = [name for name in names if name.startswith("seconds/")]
    by_role = [name for name in sorted(names) if name.startswith(("role/", "eval_role/"))]
    charts = CHARTS | {name: name for name in by_role}
    if everything:
        charts |= {name: name for name in sorted(names.keys() - {"step", *stages, *CHARTS.values()})}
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
    drawn = [Line(label, colour_of(index), _finite(points)) for index, (label, points) in enumerate(lines.items())]
    return _chart(title, drawn, legend=len(lines) > 1)


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _finite(points: Iterable[Any]) -> list[Any]:
    # The bound leaves room to subtract and round them.
    return sorted(point for point in points if all(isinstance(v, int | float) and abs(v) < 1e300 for v in point))


def _series(rows: Rows, name: str) -> tuple[list[Any], list[Any]]:
    """A metric's points, and the band of its confidence interval if it has one."""
    if name.endswith("tokens/episodes"):
        totals = _finite((row.get("step"), row.get(name.partition("/")[0]), row.get("episodes")) for row in rows)
        return [(step, total / count) for step, total, count in totals if count], []
    band = _finite((row.get("step"), row.get(f"{name}_low"), row.get(f"{name}_high")) for row in rows)
    return _finite((row.get("step"), row.get(name)) for row in rows), _outline(band)


def _outline(band: Sequence[tuple[float, float, float]]) -> list[tuple[float, float]]:
    """The corners of a band, from each step's low and high: along its lower edge, and back along its upper one."""
    return [(x, low) for x, low, _ in band] + [(x, high) for x, _, high in reversed(band)]


def _thinned(line: Line, width: int) -> Line:
    """A long line as the means over `width` steps. All the lines of a chart use one width, so that they line up."""
    if len(line.points) <= MAX_POINTS:
        return line
    buckets = defaultdict(list)
    for x, y in line.points:
        buckets[min(math.ceil(x / width) * width, line.points[-1][0])].append(y)
    band = [(x, min(values), max(values)) for x, values in buckets.items()]
    return replace(line, points=[(x, fmean(values)) for x, values in buckets.items()], band=_outline(band))


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """Round values, from at or below `low` to at or above `high`."""
    if high - low <= abs(high) / 200 + 1e-300:  # labels have too few digits to tell these apart
        margin = max(abs(high) / 10, smallest) if abs(high) > 1e-290 else 1
        low = low - margin if low else 0
        high += margin
    rough = max((high - low) / 5, smallest)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _chart(title: str, lines: Sequence[Line], legend: bool) -> Markup:
    if not (lines := [line for line in lines if line.points]):
        return Markup()
    latest = [(line, line.points[-1][1]) for line in lines]
    first = min(0, *(line.points[0][0] for line in lines))
    last = max(1, *(line.points[-1][0] for line in lines))
    lines = [_thinned(line, math.ceil((last - first) / MAX_POINTS)) for line in lines]
    values = [value for line in lines for _, value in (*line.points, *line.band)]
    plot = Plot(first, last, _ticks(min(values), max(values), 0))
    steps = [step for step in _ticks(first, last, 1) if first <= step <= last]
    box = {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    return macros("chart.html").chart(title, lines, latest, plot, steps, _readouts(lines, plot, legend), legend, box)


def _readouts(lines: Sequence[Line], plot: Plot, named: bool) -> Iterator[dict[str, Any]]:
    """Strips that cover the chart, each of which shows the values at one step while the pointer is over it."""
    texts = defaultdict(list)
    links = {step: line.link for line in reversed(lines) if line.link for step, _ in line.points}
    for line in lines:
        for step, value in line.points:
            texts[step].append((line.colour, f"{line.label} {number(value)}" if named else number(value)))
    steps = sorted(texts)
    edges = [LEFT, *((plot.x(a) + plot.x(b)) / 2 for a, b in pairwise(steps)), RIGHT]
    for step, (left, right) in zip(steps, pairwise(edges), strict=True):
        place = {"x": plot.x(step), "left": round(left, 1), "width": round(right - left, 1)}
        yield place | {"step": step, "texts": texts[step], "link": links[step](step) if links else None}
