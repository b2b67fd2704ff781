"""What a run shows while it goes: a live panel on a terminal or in a notebook, and plain lines anywhere else."""

import asyncio
import logging
import math
import statistics
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

from markupsafe import Markup
from rich.console import Console, RenderableType
from rich.console import Group as Stack
from rich.live import Live
from rich.markup import escape
from rich.panel import Panel
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from agentrl import render
from agentrl.errors import AgentRLError
from agentrl.messages import Message, text_of
from agentrl.rollouts.group import Group
from agentrl.runs.files import Journal
from agentrl.terminal import printable
from agentrl.trajectory import Trajectory

BARS = "▁▂▃▄▅▆▇█"
SAMPLE_MESSAGES = 6
SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_DRAWS = 0.5
"""Jupyter drops the output of a kernel that floods it."""
HEADLINE = {
    "reward": ".3f",
    "data_loss": ".3f",
    "teacher_kl": ".3f",
    "eval_reward": ".3f",
    "eval_loss": ".3f",
    "logprob_gap": ".4f",
    "tokens": "d",
    "step_seconds": ".1f",
}
PROBLEMS = (
    "failed_episodes",
    "left_out_episodes",
    "eval_failed_episodes",
    "eval_left_out_episodes",
    "retries",
    "skipped_tasks",
    "eval_skipped_tasks",
    "skipped_data",
    "skipped_updates",
    "stop/timeout",
)
"""Shown only in the steps that have them."""


def curve(values: list[float], width: int) -> str:
    """One bar per value, or per run of values where there are more than fit."""
    size = math.ceil(len(values) / max(width, 1))
    means = [statistics.fmean(values[start : start + size]) for start in range(0, len(values), size)]
    low = min(means)
    span = (max(means) - low) or 1
    return "".join(BARS[round((mean - low) / span * (len(BARS) - 1))] for mean in means)


class Display(logging.Handler):
    """Shows a run's progress, and agentrl's warnings while it is open."""

    def __init__(self, total: int | None, unit: str, warnings: Journal | None = None, *, stderr: bool = False) -> None:
        """`warnings` keeps them too, for the viewer."""
        super().__init__(logging.WARNING)
        self._warnings = warnings
        self._total = total
        self._unit = unit
        self._console = Console(highlight=False, force_jupyter=False, stderr=stderr)
        columns = unit, MofNCompleteColumn(), BarColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn()
        self._progress = Progress(*columns, console=self._console, speed_estimate_period=3600)
        self._bar = self._progress.add_task(unit, total=total)
        self._rewards: list[tuple[int, float]] = []
        self._held_out: list[tuple[int, float]] = []
        self._latest: list[str] = []
        self._output: Any = None
        """In a notebook, the handle of the output. It is plain HTML, so it needs no widgets, and stays when saved."""
        self._redraw_due: asyncio.TimerHandle | None = None
        self._sample: Trajectory | None = None
        self._last_line = time.monotonic()
        self._live = Live(console=self._console, get_renderable=self._render, refresh_per_second=2)

    def __enter__(self) -> Self:
        logging.getLogger("agentrl").addHandler(self)
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):  # IPython in a terminal has no kernel
            from IPython.display import display

            self._output = display(self._render_for_notebook(), raw=True, display_id=True)
        elif self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._output:
            self._redraw()
        logging.getLogger("agentrl").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(f"warning: {record.getMessage()}")
        if self._warnings:
            step = int(self._progress.tasks[0].completed) if self._unit == "step" else 0
            with suppress(AgentRLError):  # the warning may be that the disk is full
                self._warnings.append([{"step": step, "message": record.getMessage()}])

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def history(self, rows: list[dict[str, Any]]) -> None:
        self._rewards = _points(rows, "reward")
        self._held_out = _points(rows, "eval_reward")
        self._progress.reset(self._bar, completed=max((row["step"] + 1 for row in rows), default=0))

    def step(self, row: dict[str, Any], sample: Trajectory | None) -> None:
        self._held_out += _points([row], "eval_reward")
        self._advance(row["step"], _points([row], "reward"), sample)
        figures = [f"{name} {row[name]:{form}}" for name, form in HEADLINE.items() if row.get(name) is not None]
        figures += [f"{name} {value:.3f}" for name, value in row.items() if name.startswith("role/")]
        problems = [f"{name} {row[name]:g}" for name in PROBLEMS if row.get(name)]
        self._latest = [*figures, *problems]
        if not self._output or problems:
            self.say("  ".join([f"step {row['step']}/{self._total}", *self._latest]))

    def task(self, done: int, group: Group, sample: Trajectory | None) -> None:
        self._advance(done, [(done, statistics.fmean(group.rewards.values()))] if group.rewards else [], sample)
        if not (self._live.is_started or self._output) and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(f"task {done}/{self._total or '?'}")

    def _advance(self, done: int, rewards: list[tuple[int, float]], sample: Trajectory | None) -> None:
        self._progress.update(self._bar, completed=done)
        self._rewards += rewards
        self._sample = sample or self._sample
        if self._output and not self._redraw_due:
            self._redraw_due = asyncio.get_running_loop().call_later(SECONDS_BETWEEN_DRAWS, self._redraw)

    def _redraw(self) -> None:
        if self._redraw_due:
            self._redraw_due.cancel()
        self._redraw_due = None
        self._output.update(self._render_for_notebook(), raw=True)

    def _render_for_notebook(self) -> dict[str, str]:
        bar = self._progress.tasks[0]
        left = [f"{timedelta(seconds=bar.time_remaining)} left"] if bar.time_remaining else []
        line = " · ".join([f"{self._unit} {bar.completed}/{self._total or '?'}", *left, *self._latest])
        value = Markup(' max="{}" value="{}"').format(self._total, bar.completed) if self._total else ""
        parts = [Markup("<p><progress{}></progress><br>{}</p>").format(value, line)]
        if self._unit == "step":  # the order in which tasks finish makes no curve
            parts.append(render.chart_html("Reward", {"training": self._rewards, "held out": self._held_out}))
        return {"text/html": render.standalone(*parts), "text/plain": line}

    def _render(self) -> RenderableType:
        parts: list[RenderableType] = [self._progress]
        if rewards := [reward for _, reward in self._rewards]:
            bars = curve(rewards, self._console.width - 32)
            parts.append(Text.assemble("reward ", (bars, "green"), f" {min(rewards):.2f} to {max(rewards):.2f}"))
        if sample := self._sample:
            lines = [_one_line(message) for message in sample.messages[-SAMPLE_MESSAGES:]]
            seat = f"the seat {escape(sample.role)}" if sample.role else "an episode"
            title = f"{seat}: reward {sample.reward}, {sample.stop_reason}"
            parts.append(Panel(Stack(*lines), title=title, title_align="left"))
        return Stack(*parts)


def _points(rows: list[dict[str, Any]], name: str) -> list[tuple[int, float]]:
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]


def _one_line(message: Message) -> Text:
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ()]
    said = printable(" ".join(" ".join([text_of(message)[:500], *calls]).split()))
    style = "bold" if message["role"] == "assistant" else "dim"
    return Text.assemble(
        (f"{printable(message['role']):>9} ", "cyan"), (said, style), no_wrap=True, overflow="ellipsis"
    )
