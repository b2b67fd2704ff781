"""What each page shows. All of its state is in its URL."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from agentrl import render
from agentrl.errors import ConfigError
from agentrl.render.curves import colour_of
from agentrl.render.episode import shade
from agentrl.render.markup import environment
from agentrl.server.errors import ApiError
from agentrl.store import Episode
from agentrl.viewer.query import CHOICES, COLUMNS, Query
from agentrl.viewer.runs import ShownRun

PAGE_ROWS = 50
_TEMPLATES = environment("agentrl.viewer", "templates")
_TEMPLATES.globals.update(shade=shade, colour_of=colour_of, columns=COLUMNS, choices=CHOICES)


class Page:
    """One request. Each public method gives the HTML of the path with its name."""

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
        self._colour = parameters.get("colour")
        self.status = 200

    async def curves(self) -> str:
        shown = self._given.getlist("show") or list(self._runs)
        everything = "all" in self._given
        metrics = {name: list(run.folder.metrics.rows()) for name, run in self._runs.items()}
        drawn = {name: rows if name in shown else [] for name, rows in metrics.items()}
        charts = render.curves_html(drawn, everything=everything, link=self._step_link)
        identities = [run.folder.identity for run in self._runs.values()]
        differing = [
            name
            for name, value in identities[0].items()
            if name not in ("command", "model") and not isinstance(value, dict)
            if any(other.get(name, value) != value for other in identities)
        ]
        steps = {name: rows[-1]["step"] for name, rows in metrics.items() if rows}
        return self._html("curves", charts=charts, steps=steps, shown=shown, everything=everything, differing=differing)

    async def episodes(self) -> str:
        asked = self._given.get("page", "1")
        preview = await self._listing.preview() if self._query == Query() and asked == "1" else []
        problems = []
        try:
            if not (asked.isdecimal() and len(asked) < 10):
                raise ConfigError(f"page must be a number, not {asked!r:.40}")
            entries = preview or await self._listing.select(self._query)
        except ConfigError as error:
            self.status = 400
            problems.append(str(error))
            entries = []
        pages = max(1, math.ceil(len(entries) / PAGE_ROWS))
        page = min(max(int(asked), 1), pages) if entries else 1
        listed = entries[(page - 1) * PAGE_ROWS : page * PAGE_ROWS]
        rewards = [reward for entry in entries if (reward := entry.tags.get("reward")) is not None]
        return self._html(
            "episodes",
            rows=[(entry, *self._listing.excerpts(entry, self._query.text)) for entry in listed],
            mean=sum(rewards) / len(rewards) if rewards else None,
            largest=max(map(abs, rewards), default=0) or 1,
            matches=len(entries),
            total=len(self._listing.source.entries),
            roles=sorted(
                {entry.tags["role"] for entry in self._listing.source.entries.values() if "role" in entry.tags}
            ),
            preview=bool(preview),
            page=page,
            pages=pages,
            problems=problems + self._listing.source.problems,
        )

    async def episode(self) -> str:
        keys = [entry.key for entry in await self._listing.select(self._query)]
        key = self._given.get("id", "")
        episode, advantages = self._load(key)
        at = keys.index(key) if key in keys else None
        tokenizer = self._run.tokenizer() if episode.trajectory.segments else None
        colour = self._colour or "mask"
        body = render.episode_html(
            episode.trajectory, tokenizer=tokenizer, task=episode.task, advantages=advantages, colour=colour
        )
        as_ids = bool(episode.trajectory.segments) and tokenizer is None
        page = (at or 0) // PAGE_ROWS + 1
        return self._html("episode", episode=episode, body=body, keys=keys, at=at, page=page, as_ids=as_ids)

    async def group(self) -> str:
        name = self._given.get("id", "")
        entries = [entry for entry in await self._listing.select(Query()) if entry.tags.get("group") == name]
        if not entries:
            raise ApiError(404, f"{self._run.name} has no group {name!r:.80}")
        ranked = sorted(Query(sort="-reward").sorted(entries), key=lambda entry: entry.tags.get("role", ""))
        loaded = {entry.key: self._load(entry.key) for entry in ranked}
        members = {key: (episode.trajectory, advantages) for key, (episode, advantages) in loaded.items()}
        body = render.group_html(members, {key: self._filtered("episode", id=key) for key in members})
        has_roles = len({entry.tags.get("role") for entry in entries}) > 1
        step = entries[0].tags.get("step")
        return self._html("group", name=name, body=body, size=len(members), has_roles=has_roles, step=step)

    def problem(self, message: str) -> str:
        return self._html("problem", message=message)

    def _load(self, key: str) -> tuple[Episode, list[float]]:
        if not (found := self._listing.source.episode(key)):
            raise ApiError(404, f"{self._run.name} has no episode {key!r:.80}; the retention may have dropped it")
        return found

    def _link(self, path: str, **parameters: Any) -> str:
        """A URL within this run. It is relative, so that the pages also work behind a proxy's prefix."""
        given = {name: value for name, value in (self._place | parameters).items() if value not in (None, "")}
        return f"{path}?{urlencode(given, safe='/', errors='replace')}".removesuffix("?")

    def _step_link(self, run: str, metric: str, step: float) -> str:
        place = {"run": run if len(self._runs) > 1 else None, "set": "held-out" if metric.startswith("eval_") else None}
        return self._link("episodes", **place, step=step)

    def _filtered(self, path: str, **parameters: Any) -> str:
        return self._link(path, **asdict(self._query) | {"colour": self._colour} | parameters)

    def _html(self, template: str, **values: Any) -> str:
        tab = "held-out" if self._held_out else "episodes"
        return _TEMPLATES.get_template(f"{template}.html").render(
            runs=self._runs,
            run=self._run,
            tab=template if template in ("curves", "problem") else tab,
            has_held_out=self._held_out or self._run.folder.completions.path.exists(),
            place=self._place,
            query=self._query,
            link=self._link,
            filtered=self._filtered,
            **values,
        )
