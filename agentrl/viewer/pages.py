"""What each page shows. All of its state is in its URL."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from agentrl import render
from agentrl.errors import ConfigError
from agentrl.render.curves import pen_of, points_of
from agentrl.render.markup import environment, macros, number
from agentrl.server.errors import ApiError
from agentrl.store import Episode
from agentrl.store.catalog import Entry
from agentrl.store.cells import StoreError
from agentrl.viewer.differences import differences
from agentrl.viewer.journals import stamp_of
from agentrl.viewer.listing import Matches
from agentrl.viewer.query import CHOICES, COLUMNS, Query, range_test, reader_of, task_of
from agentrl.viewer.runs import ShownRun
from agentrl.viewer.search import Phrase
from agentrl.viewer.solve_rates import TASK_ORDERS, periods_of, task_records
from agentrl.viewer.verdicts import TableTotals, is_dropped, parent_of, step_of, verdict

PAGE_ROWS = 50
_TEMPLATES = environment("agentrl.viewer", "templates")
_TEMPLATES.globals.update(columns=COLUMNS, choices=CHOICES, pen_of=pen_of, swatch=macros("chart.html").swatch)
_TEMPLATES.globals.update({each.__name__: each for each in (reader_of, task_of, step_of, parent_of, is_dropped)})


class TablePage(NamedTuple):
    """One page of a table."""

    rows: Sequence[Any]
    number: int
    last: int


class Page:
    """One request. Each public method gives the body of the path with its name."""

    def __init__(self, runs: Mapping[str, ShownRun], parameters: QueryParams) -> None:
        self._runs = runs
        self._given = parameters
        self._query = Query.of(parameters)
        if (name := parameters.get("run", next(iter(runs)))) not in runs:
            raise ApiError(404, f"there is no run named {name!r:.80}")
        self._run = runs[name]
        self._held_out = parameters.get("set") == "held-out"
        self._listing = self._run.held_out if self._held_out else self._run.stored
        self._place = {"run": name if len(runs) > 1 else None, "set": "held-out" if self._held_out else None}
        self._problems: list[str] = []
        self.status = 200

    async def curves(self) -> str:
        shown = [name for name in self._given.getlist("show") if name in self._runs] or list(self._runs)
        drawn = {name: self._metrics(run) if name in shown else [] for name, run in self._runs.items()}
        everything = "all" in self._given
        return self._html(
            "curves",
            charts=render.curves_html(drawn, everything=everything, links=self._chart_links),
            shown=shown,
            everything=everything,
            differences=differences([run.settings() for run in self._runs.values()]),
        )

    async def points(self) -> str:
        """Every point of one line, as JSON: the step and the value, as numbers and then as text."""
        points = points_of(self._metrics(self._run), self._given.get("metric", "")).tolist()
        return json.dumps([(step, value, number(step), number(value)) for step, value in points])

    async def episodes(self) -> str:
        is_front = self._query == Query() and "page" not in self._given
        preview = await self._listing.preview() if is_front else []
        entries, unsearched = Matches(preview) if preview else await self._select(self._query)
        page = self._paged(entries)
        phrase = self._phrase() if entries else None
        return self._table(
            "episodes",
            page=page,
            excerpts=[self._listing.excerpt(entry, phrase) for entry in page.rows],
            matches=len(entries),
            tally=TableTotals.of(entries),
            charted=self._charted_step(),
            preview=bool(preview),
            unsearched=unsearched,
        )

    async def tasks(self) -> str:
        self._query = Query(step=self._query.step, role=self._query.role)
        entries, _ = await self._select(self._query)
        periods = periods_of(entries)
        pass_reward = self._run.settings().get("pass_reward", 1.0)
        tasks = list(task_records(entries, periods, pass_reward).values())
        order = self._given.get("order", "rate")
        if key := TASK_ORDERS.get(order.removeprefix("-")):
            tasks.sort(key=key, reverse=order.startswith("-"))
        else:
            self._refuse(f"order must be one of {', '.join(TASK_ORDERS)}, not {order!r:.40}")
        page = self._paged(tasks)
        return self._table(
            "tasks",
            page=page,
            labels=[self._listing.task_label(task.newest) for task in page.rows],
            rates=[task.rate for task in tasks],
            periods=periods,
            pass_reward=pass_reward,
            order=order,
        )

    async def episode(self) -> str:
        keys = [entry.key for entry in (await self._listing.select(self._query)).entries]
        key = self._given.get("id", "")
        episode, advantages = self._load(key)
        trajectory = episode.trajectory
        tokenizer = self._run.tokenizer() if trajectory.segments else None
        phrase = self._phrase()
        body = render.episode_html(
            trajectory,
            tokenizer=tokenizer,
            task=episode.task,
            advantages=advantages,
            colour=self._given.get("colour", "mask"),
            first_turn=self._whole_number("turn"),
            turn_link=lambda turn: self._filtered("episode", id=key, turn=turn),
            searched=phrase.pattern if phrase else None,
            verdict=verdict(episode.tags),
        )
        at = keys.index(key) if key in keys else None
        as_ids = bool(trajectory.segments) and tokenizer is None
        page = (at or 0) // PAGE_ROWS + 1
        return self._html("episode", episode=episode, body=body, keys=keys, at=at, page=page, as_ids=as_ids)

    async def group(self) -> str:
        name = self._given.get("id", "")
        uses: dict[Any, list[Entry]] = {}  # a server's clients may use one id for many groups
        for entry in (await self._listing.select(Query())).entries:
            if entry.tags.get("group") == name:
                uses.setdefault((step_of(entry.tags), entry.tags.get("taken_with")), []).append(entry)
        if not uses:
            raise ApiError(404, f"{self._run.name} has no group {name!r:.80}")
        member = self._given.get("of")
        entries = max(uses.values(), key=lambda entries: any(entry.key == member for entry in entries))
        members = []
        for entry in sorted(Query(sort="-reward").sorted(entries), key=lambda entry: entry.tags.get("role", "")):
            with suppress(StoreError):  # the listing's problems now name it
                members.append(self._member(entry))
        return self._html(
            "group",
            name=name,
            body=render.group_html(members, self._run.tokenizer() if not self._held_out else None) if members else "",
            entries=entries,
            has_roles=len({entry.tags.get("role") for entry in entries}) > 1,
            others=[each[0] for each in uses.values() if each is not entries],
            problems=self._listing.source.problems,
        )

    def problem(self, message: str) -> str:
        return self._html("problem", message=message)

    async def _select(self, query: Query) -> Matches:
        try:
            return await self._listing.select(query)
        except ConfigError as error:
            self._refuse(str(error))
            return Matches([])

    def _refuse(self, problem: str) -> None:
        """Show the page all the same, so that its form can be put right."""
        self.status = 400
        self._problems = [problem]

    def _whole_number(self, name: str) -> int:
        text = self._given.get(name, "1")
        if not (text.isdecimal() and len(text) < 10):
            raise ConfigError(f"{name} must be a number, not {text!r:.40}")
        return max(1, int(text))

    def _paged(self, rows: Sequence[Any]) -> TablePage:
        last = max(1, math.ceil(len(rows) / PAGE_ROWS))
        page = min(self._whole_number("page"), last)
        return TablePage(rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS], page, last)

    def _phrase(self) -> Phrase | None:
        return Phrase(self._query.text) if self._query.text else None

    def _metrics(self, run: ShownRun) -> list[dict[str, Any]]:
        """The rows of the steps that are asked for."""
        rows = run.metrics.rows()
        try:
            admits = range_test("step", self._query.step) if self._query.step else None
        except ConfigError as error:
            self._refuse(str(error))
            return rows
        return [row for row in rows if admits(row["step"])] if admits else rows

    def _charted_step(self) -> dict[str, Any]:
        """If the table lists just one step, what the charts have for it."""
        is_by_step = self._query.step and replace(self._query, step="", sort="") == Query()
        rows = self._metrics(self._run) if is_by_step else []
        if len(rows) != 1:
            return {}
        prefix = "eval_" if self._held_out else ""
        return {name: rows[0].get(prefix + name) for name in ("reward", "episodes", "skipped_tasks")}

    def _load(self, key: str) -> tuple[Episode, list[float]]:
        """A step stores no advantages for an episode in which they are all 0."""
        if not (found := self._listing.source.episode(key)):
            raise ApiError(404, f"{self._run.name} has no episode {key!r:.80}; the retention may have dropped it")
        episode, advantages = found
        if not advantages and episode.tags.get("step") and episode.trajectory.segments:
            advantages = [0.0] * sum(turn.end - turn.start for turn in episode.trajectory.turns)
        return episode, advantages

    def _member(self, entry: Entry) -> render.GroupMember:
        episode, advantages = self._load(entry.key)
        return render.GroupMember(
            name=entry.key,
            link=self._filtered("episode", id=entry.key),
            trajectory=episode.trajectory,
            advantages=advantages,
            verdict=verdict(episode.tags),
            parent=parent_of(episode.tags),
        )

    def _link(self, path: str, **parameters: Any) -> str:
        """A URL within this run. It is relative, so that the pages also work behind a proxy's prefix."""
        given = {name: value for name, value in (self._place | parameters).items() if value not in (None, "")}
        return f"{path}?{urlencode(given, safe='/', errors='replace')}".removesuffix("?")

    def _chart_links(self, run: str, metric: str) -> tuple[str, str]:
        place = {"run": run if len(self._runs) > 1 else None, "set": "held-out" if metric.startswith("eval_") else None}
        return self._link("points", **place, metric=metric, step=self._query.step), self._link("episodes", **place)

    def _filtered(self, path: str, **parameters: Any) -> str:
        return self._link(path, **asdict(self._query) | {"colour": self._given.get("colour")} | parameters)

    def _table(self, template: str, **values: Any) -> str:
        source = self._listing.source
        return self._html(
            template,
            total=len(source.entries),
            roles=sorted({entry.tags["role"] for entry in source.entries.values() if "role" in entry.tags}),
            problems=[*filter(None, [self._run.problem]), *source.problems],
            **values,
        )

    def _html(self, template: str, problems: Sequence[str] = (), **values: Any) -> str:
        tab = "held-out" if self._held_out else "episodes"
        return _TEMPLATES.get_template(f"{template}.html").render(
            runs=self._runs,
            run=self._run,
            tab=template if template in ("curves", "tasks", "problem") else tab,
            has_held_out=self._held_out or stamp_of(self._run.folder.completions.path),
            place=self._place,
            query=self._query,
            link=self._link,
            filtered=self._filtered,
            problems=[*self._problems, *problems],
            **values,
        )
