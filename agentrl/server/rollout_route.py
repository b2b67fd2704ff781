"""POST /rollouts: the served recipe's own agent, on a client's tasks."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace

from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from agentrl.errors import AgentRLError
from agentrl.messages import opening_messages
from agentrl.rollouts.context_limit import ContextLimit
from agentrl.rollouts.group import Job
from agentrl.rollouts.summary import stored_group
from agentrl.rollouts.window import as_finished
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.sampling import derive_seed
from agentrl.server.apis.base import Json
from agentrl.server.errors import ApiError
from agentrl.server.http_responses import Stream
from agentrl.server.limits import MAX_CHOICES
from agentrl.server.sessions import ROLLOUT, Sessions


class NewRollouts(BaseModel):
    model_config = ConfigDict(extra="forbid")
    tasks: list[Json] = Field(min_length=1)
    group_size: int | None = Field(None, ge=1, le=MAX_CHOICES)
    source: str | None = Field(None, description="Whose agent and reward to use, if the recipe has several sources.")
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class RolloutRoute:
    sessions: Sessions
    worker: AgentLoopWorker
    jobs: Mapping[str, Job]
    """By source. A request fills in the name, the task and the seed."""

    async def answer(self, body: NewRollouts) -> Response:
        """One line of JSON for each episode: its exported row, and the `index` of its task."""
        source = next(iter(self.jobs)) if body.source is None and len(self.jobs) == 1 else body.source
        if source is None or source not in self.jobs:
            raise ApiError(400, f"source must be one of {list(self.jobs)}", param="source")
        for task in body.tasks:
            for key in ("messages", "prompt"):
                if isinstance(task.get(key), list):
                    task[key] = await self.sessions.dispatcher.plain(task[key])
                if task.get(key) and isinstance(task[key], str | list):
                    ContextLimit(self.worker.config.max_tokens).check_characters(opening_messages({key: task[key]}), [])
        job = self.jobs[source]
        job = replace(job, group=ROLLOUT + secrets.token_hex(8), size=body.group_size or job.size)
        return Stream(self._lines(job, body), "application/x-ndjson")

    async def _lines(self, job: Job, body: NewRollouts) -> AsyncGenerator[str, None]:
        dispatcher = self.sessions.dispatcher
        seed = job.group if body.seed is None else body.seed
        episodes_at_once = min(self.worker.config.episodes_at_once, dispatcher.limits.max_queue)
        width = min(len(body.tasks), max(1, episodes_at_once // job.size))

        def start(index: int) -> asyncio.Task[list[Json]]:
            sampling = replace(job.sampling, seed=derive_seed(seed, index))
            own = replace(job, group=f"{job.group}-{index}", task=body.tasks[index], sampling=sampling)
            return asyncio.create_task(self._rows(own, index))

        with dispatcher.admit(width * job.size):
            yield ""  # sends the status
            async with aclosing(as_finished(map(start, range(len(body.tasks))), width)) as batches:
                async for done in batches:
                    yield "".join(json.dumps(row) + "\n" for task in done for row in task.result())

    async def _rows(self, job: Job, index: int) -> list[Json]:
        group = None
        try:
            group = await self.worker.run_group(job)
            rows = [episode.exported() for episode in await self.worker.episodes.get(group.episodes)]
            return [{"index": index} | row for row in rows or [{"error": group.skipped}]]
        except AgentRLError as error:
            return [{"index": index, "error": str(error)}]
        finally:
            stored = group.episodes if group else await stored_group(self.worker.episodes, job.group)
            self.sessions.archive_soon(list(stored))
            if not group:
                await self.worker.episodes.journals.delete(job.keys)
