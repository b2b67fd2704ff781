"""`agentrl check`: what training would see, shown before a long run."""

import statistics
import time
from dataclasses import replace
from itertools import groupby

from rich.console import Console
from rich.text import Text

from agentrl.engines.protocol import Generation, Request
from agentrl.errors import AgentRLError
from agentrl.recipe import Recipe
from agentrl.rollouts.group import Group
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.runs.runtime import Runtime, Setup, plan
from agentrl.store import Episodes, LocalStore
from agentrl.terminal import printable
from agentrl.trainers.offload import trainer_turn
from agentrl.trainers.stages import LARGEST_GAP, logprob_gap
from agentrl.trainers.torch_backend import TorchBackend
from agentrl.trajectory import Segment

MEASURED_TASKS = 200
MEASURING_SECONDS = 2
TRIED_TASKS = 20


async def check(recipe: Recipe) -> None:
    """Prints a report, and raises if the recipe would not train."""
    recipe.check_trainable()
    # One engine and the trainer, as the run would have them: a large model may need its ranks to fit.
    address = recipe.ray_address if recipe.ranks or recipe.starts_vllm else None
    one = {"engines": 1, "vllm_urls": next(iter(recipe.vllm_servers), None), "ray_address": address}
    recipe = recipe.override(workers=0, shards=0, max_lag=0, kl_coef=0.0, group_size=1, **one)
    console, tasks = Console(highlight=False, soft_wrap=True), plan(recipe, "train", recipe.tasks)
    if recipe.eval_tasks is not None:
        plan(recipe, "eval", recipe.eval_tasks)

    def show(label: str, finding: object) -> None:
        console.print(Text.assemble((f"{label}: ", "bold"), printable(str(finding))))

    async with Setup.load(recipe, [tasks], needs_reward=True) as setup:
        show("tool format", setup.chat_format.tool_format)
        show("template forks", " ".join(setup.chat_format.forks()) or "never")
        show("task lengths", await _lengths(setup, tasks))
        async with Runtime.start(setup, None, train=True) as runtime:
            assert runtime.backend is not None
            if isinstance(runtime.backend, TorchBackend):
                shared = runtime.backend.policy.shares_prefixes
                show("prefix sharing", "on" if shared else "off, since this model takes one sequence per row")
            group = Group()
            for position in range(TRIED_TASKS):
                group = await runtime.rollouts.run_group(tasks.job(position, tasks.tasks.draw(position), {}))
                if not group.skipped:
                    break
            for episode in await runtime.episodes.get(group.episodes):
                trajectory = episode.trajectory
                for number, segment in enumerate(trajectory.segments, 1):
                    show(f"segment {number} of {len(trajectory.segments)}", "trained tokens are between ⟦ and ⟧")
                    console.print(_highlighted(segment, setup))
                show("episode", f"{trajectory.num_turns} turns, {trajectory.stop_reason}, reward {trajectory.reward}")
            if group.problem:
                raise AgentRLError(f"the episode has no reward: {group.problem}")
            if not trajectory.turns:
                raise AgentRLError("the agent never called the model")
            async with trainer_turn(runtime.rollouts):
                gap = await runtime.compute.run(logprob_gap, runtime.backend, trajectory.segments)
            show("sampler/trainer logprob gap", f"{gap:.6f}")
            if not gap < LARGEST_GAP:
                raise AgentRLError(f"the sampler and the trainer disagree by {gap:.3f}; try --dtype float32")


class _Measured(Exception):
    pass


class _Ruler:
    """An engine that ends each episode at its first request, which shows the prompt as the agent really builds it."""

    def __init__(self) -> None:
        self.lengths: list[int] = []

    async def generate(self, request: Request, on_token: object = None) -> Generation:
        self.lengths.append(len(request.prompt))
        raise _Measured


async def _lengths(setup: Setup, tasks: Plan) -> str:
    ruler, limit, problems = _Ruler(), setup.settings.max_tokens, []
    unlimited = replace(setup.settings, max_tokens=None)
    worker = AgentLoopWorker(ruler, setup.chat_format, Episodes(await LocalStore.open()), setup.programs, unlimited)
    deadline = time.monotonic() + MEASURING_SECONDS
    for position in range(min(MEASURED_TASKS, tasks.tasks.size or MEASURED_TASKS)):
        measured = len(ruler.lengths)
        _, error = await worker.run_episode(tasks.job(position, tasks.tasks.draw(position), {}), 0)
        if len(ruler.lengths) == measured:
            problems.append(error)
        if time.monotonic() > deadline:
            break
    report = [f"{position + 1} of {tasks.tasks.size or 'the'} tasks measured"]
    if lengths := ruler.lengths:
        report.append(f"prompts have {min(lengths)} to {max(lengths)} tokens, median {statistics.median(lengths):g}")
        report.append(f"{sum(n >= limit for n in lengths)} reach the limit of {limit}" if limit else "no limit")
    if problems:
        report.append(f"{len(problems)} cannot start, such as: {problems[0]}")
    return "; ".join(report)


def _highlighted(segment: Segment, setup: Setup) -> Text:
    pictures = {depth: placed for placed in segment.images for depth in range(placed.start, placed.end)}
    text = Text()
    for (trained, picture), depths in groupby(range(len(segment.ids)), lambda d: (segment.mask[d], pictures.get(d))):
        ids = [segment.ids[depth] for depth in depths]
        piece = f"[image, {len(ids)} tokens]" if picture else printable(setup.chat_format.tokenizer.decode(ids))
        text.append(f"⟦{piece}⟧" if trained else piece, "bold green" if trained else "dim")
    return text
