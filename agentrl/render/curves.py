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
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 400, 210, 50, 388, 10, 184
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
    band: Sequence[tuple[float, float, float]] = ()
    """x, low and high."""
    link: Callable[[float], str] | None = None


def curves_html(runs: Mapping[str, Rows], *, everything: bool = False, link: Link | None = None) -> Markup:
    """A chart for each usual metric that some run has, or for all of them."""

    def line(run: str, name: str, label: str, index: int) -> Line:
        return Line(label, colour_of(index), *_series(runs[run], name), link and partial(link, run, name))

    names = dict.fromkeys(name for rows in runs.values() for row in rows for name in row)
    stages, charts = [name for name in names if name.startswith("seconds/")], dict(CHARTS)
    if everything:
        charts |= {name: name for name in sorted(names.keys() - {"step", *stages, *CHARTS.values()})}
    figures = []
    for title, name in charts.items():
        lines = [line(run, name, run, index) for index, run in enumerate(runs)]
        figures.append(_chart(title, lines, "step", legend=len(runs) > 1))
    for run in runs:
        lines = [line(run, name, name.removeprefix("seconds/"), index) for index, name in enumerate(stages)]
        figures.append(_chart("Seconds per stage" + f": {run}" * (len(runs) > 1), lines, "step", legend=True))
    return macros("chart.html").grid(figures) if any(figures) else Markup()


def chart_html(title: str, lines: Mapping[str, Iterable[tuple[float, Any]]], unit: str = "step") -> Markup:
    """One chart. It is empty if no line has a finite point."""
    drawn = [Line(label, colour_of(index), _finite(points)) for index, (label, points) in enumerate(lines.items())]
    return _chart(title, drawn, unit, legend=len(lines) > 1)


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
    return _finite((row.get("step"), row.get(name)) for row in rows), band


def _thinned(line: Line, width: int) -> Line:
    """All the lines of a chart use one width, so that their points line up."""
    if len(line.points) <= MAX_POINTS:
        return line
    buckets = defaultdict(list)
    for x, y in line.points:
        buckets[min(math.ceil(x / width) * width, line.points[-1][0])].append(y)
    band = [(x, min(values), max(values)) for x, values in buckets.items()]
    return replace(line, points=[(x, fmean(values)) for x, values in buckets.items()], band=band)


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """Round values, from at or below `low` to at or above `high`."""
    if high - low <= abs(high) / 200 + 1e-300:  # labels have too few digits to tell these apart
        margin = max(abs(high) / 10, smallest) if abs(high) > 1e-290 else 1
        low, high = low and low - margin, high + margin
    rough = max((high - low) / 5, smallest)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _chart(title: str, lines: Sequence[Line], unit: str, legend: bool) -> Markup:
    if not (lines := [line for line in lines if line.points]):
        return Markup()
    latest = [number(line.points[-1][1]) for line in lines]
    first, last = min(line.points[0][0] for line in lines), max(line.points[-1][0] for line in lines)
    first, last = min(first, 0), max(last, 1)
    lines = [_thinned(line, math.ceil((last - first) / MAX_POINTS)) for line in lines]
    values = [value for line in lines for _, *point in (*line.points, *line.band) for value in point]
    levels = _ticks(min(values), max(values), 0)

    def across(x: float) -> float:
        return round(LEFT + (x - first) / (last - first) * (RIGHT - LEFT), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (y - levels[0]) / (levels[-1] - levels[0]) * (BOTTOM - TOP), 1)

    def path(points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{across(x)},{up(y)}" for x, y in points)

    shapes = [
        {
            "label": line.label,
            "colour": line.colour,
            "latest": value,
            "line": path(line.points),
            "band": path([(x, low) for x, low, _ in line.band] + [(x, high) for x, _, high in line.band[::-1]]),
            "dots": [(across(x), up(y)) for x, y in line.points] if len(line.points) <= 12 else [],
        }
        for line, value in zip(lines, latest, strict=True)
    ]
    return macros("chart.html").chart(
        title,
        shapes,
        [(across(x), number(x)) for x in _ticks(first, last, 1) if first <= x <= last],
        [(up(y), number(y)) for y in levels],
        list(_readouts(lines, across, unit, legend)),
        legend,
        {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
    )


def _readouts(
    lines: Sequence[Line], across: Callable[[float], float], unit: str, named: bool
) -> Iterator[dict[str, Any]]:
    """Strips that cover the chart, each of which shows the values at one x while the pointer is over it."""
    texts = defaultdict(list)
    links = {x: line.link for line in reversed(lines) if line.link for x, _ in line.points}
    for line in lines:
        for x, y in line.points:
            texts[x].append((line.colour, f"{line.label} " * named + number(y)))
    xs = sorted(texts)
    edges = [LEFT, *((across(a) + across(b)) / 2 for a, b in pairwise(xs)), RIGHT]
    for x, left, right in zip(xs, edges, edges[1:], strict=False):
        place = {"x": across(x), "left": round(left, 1), "width": round(right - left, 1)}
        yield place | {"label": f"{unit} {number(x)}", "texts": texts[x], "link": links[x](x) if links else None}
