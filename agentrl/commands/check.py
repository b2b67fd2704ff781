"""`agentrl check`: what training would see, shown before a long run."""

import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

from rich.console import Console
from rich.text import Text

from agentrl.commands.build import TrainingRuntime, start_training
from agentrl.commands.inputs import TrainingInputs
from agentrl.commands.setup import Setup
from agentrl.commands.trainable import check_trainable
from agentrl.concurrency import gather_or_cancel
from agentrl.engines.protocol import Generation, Request
from agentrl.engines.provider import provider_named
from agentrl.errors import AgentRLError
from agentrl.recipe import Recipe
from agentrl.rollouts.group import Group
from agentrl.rollouts.report import require_a_result, summarize
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.session import Session
from agentrl.rollouts.signal import count_informative, likely_cause
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.store import Episodes, LocalStore
from agentrl.tasks import TaskSet
from agentrl.terminal import printable
from agentrl.trainers.guards import Gap, gap_limit
from agentrl.trainers.stored_batch import StoredBatch
from agentrl.trajectory import Segment

MEASURED_TASKS = 200
MEASURING_SECONDS = 2
MEASURED_ROWS = 50
SAMPLED_GROUPS = 4
TRIED_TASKS = 20
NO_SHARING = "off, since this model could not be shown to be exact on a tree; each sequence is computed whole"


async def check(recipe: Recipe) -> None:
    """Print a report, and raise if the recipe would not train."""
    check_trainable(recipe)
    # One engine and the trainer, as the run would have them: a large model may need its ranks to fit.
    first_url = next(iter(recipe.vllm_servers), None)
    recipe = recipe.override(workers=0, shards=0, max_lag=0, kl_coef=0.0, engines=1, vllm_urls=first_url)
    if not (recipe.ranks or provider_named(recipe.engine_without_plan).demand(recipe).actors):
        recipe = recipe.override(ray_address=None)
    inputs = TrainingInputs.load(recipe)
    tasks = inputs.tasks
    async with Setup.load(recipe, inputs.plans, needs_reward=True, trains=True) as setup:
        _show("tool format", setup.chat_format.tool_format)
        _show("template forks", " ".join(setup.chat_format.forks()) or "never")
        for line in inputs.reports:
            _print(Text(printable(line)))
        inputs.warn_of_overlap()
        supplied = await _check_data(setup, inputs.data) if inputs.data else []
        if tasks:
            _show("task lengths", await _lengths(setup, tasks))
        async with start_training(setup, None) as runtime:
            learner = runtime.learner
            shared = await learner.shares_prefixes()
            if shared is not None:
                _show("prefix sharing", "on" if shared else NO_SHARING)
            if supplied:
                async with runtime.engines.trainer_turn():
                    logprobs = await learner.logprobs(StoredBatch.of(supplied[:SAMPLED_GROUPS]))
                _show("loss on the first supplied rows", f"{-logprobs.mean().item():.3f}")
            if tasks:
                await _check_episodes(setup, runtime, tasks)


def _show(label: str, finding: object) -> None:
    _print(Text.assemble((f"{label}: ", "bold"), printable(str(finding))))


def _print(text: Text) -> None:
    Console(highlight=False, soft_wrap=True).print(text)


def _show_segments(segments: list[Segment], setup: Setup) -> None:
    for number, segment in enumerate(segments, 1):
        _show(f"segment {number} of {len(segments)}", "trained tokens are between ⟦ and ⟧")
        _print(_highlighted(segment, setup))


async def _check_data(setup: Setup, rows: TaskSet) -> list[Segment]:
    """Encode the first supplied rows as training would, and show one."""
    count = min(MEASURED_ROWS, rows.size or MEASURED_ROWS)
    segments, skipped = await (await setup.demonstrations(rows)).segments(range(count))
    trained = sum(sum(segment.mask) for segment in segments)
    _show("supplied rows", f"{count - skipped} of the first {count} can be used, with {trained} trained tokens")
    if not trained:
        raise AgentRLError(f"the first {count} supplied rows have nothing to train on")
    _show_segments(segments[:1], setup)
    return segments


async def _check_episodes(setup: Setup, runtime: TrainingRuntime, tasks: Plan) -> None:
    settings = setup.settings
    groups = await _sample_groups(runtime, tasks)
    keys = [key for group in groups for key, summary in group.episodes.items() if summary["turns"]]
    for episode in await runtime.episodes.get(keys[:1]):
        trajectory = episode.trajectory
        _show_segments(trajectory.segments, setup)
        parts = "".join(f", reward/{name} {value:g}" for name, value in episode.tags.get("rewards", {}).items())
        _show("episode", f"{trajectory.num_turns} turns, {trajectory.stop_reason}, reward {trajectory.reward}{parts}")
    require_a_result(groups)
    played = [group for group in groups if not group.skipped]
    stops = Counter(summary["stop_reason"] for group in played for summary in group.episodes.values())
    _show("stop reasons", ", ".join(f"{count} {reason}" for reason, count in stops.most_common()))
    if failed := summarize(played)["failed_episodes"]:
        example = next((f", such as: {group.problem}" for group in played if group.problem), "")
        _show("failed episodes", f"{failed} of {len(played) * tasks.size}{example}")
    if setup.algorithm.learns_from_rewards:
        informative = count_informative(played, compares_episodes=setup.algorithm.compares_episodes)
        cause = "" if informative else f", so there is nothing to learn: {likely_cause(played, settings.pass_reward)}"
        _show("signal", f"{informative} of {len(played)} groups have rewards that differ{cause}")

    segments = list(chain(*await runtime.episodes.segments(keys)))
    async with runtime.engines.trainer_turn():
        gap = await Gap.measure(runtime.learner, segments)
    _show("sampler/trainer logprob gap", f"{gap.mean:.6f}")
    if gap.exceeds(gap_limit(settings.dtype)):
        raise AgentRLError(f"the sampler and the trainer disagree by {gap.mean:.3f}; try --dtype float32")


async def _sample_groups(runtime: TrainingRuntime, tasks: Plan) -> list[Group]:
    """The run's first groups, and any tasks between them that cannot start."""
    groups: list[Group] = []
    missing = SAMPLED_GROUPS
    while missing and len(groups) < TRIED_TASKS:
        positions = range(len(groups), len(groups) + missing)
        jobs = [tasks.job(position, tasks.tasks.draw(position), {}) for position in positions]
        groups += await gather_or_cancel(map(runtime.runner.run_group, jobs))
        missing = SAMPLED_GROUPS - sum(not group.skipped for group in groups)
    return groups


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
    ruler = _Ruler()
    limit = setup.settings.max_tokens
    problems = []
    unlimited = replace(setup.settings, max_tokens=None)
    new_session = partial(Session, ruler, setup.chat_format)
    worker = AgentLoopWorker(new_session, Episodes(await LocalStore.open()), setup.programs, unlimited)
    deadline = time.monotonic() + MEASURING_SECONDS
    for position in range(min(MEASURED_TASKS, tasks.tasks.size or MEASURED_TASKS)):
        measured = len(ruler.lengths)
        attempt = await worker.run_episode(tasks.job(position, tasks.tasks.draw(position), {}), 0)
        if len(ruler.lengths) == measured:
            problems.append(attempt.error or attempt.trajectory.error)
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
    images = {depth: placed for placed in segment.images for depth in range(placed.start, placed.end)}
    text = Text()
    for (trained, image), depths in groupby(range(len(segment.ids)), lambda d: (segment.mask[d], images.get(d))):
        ids = [segment.ids[depth] for depth in depths]
        piece = f"[image, {len(ids)} tokens]" if image else printable(setup.chat_format.tokenizer.decode(ids))
        text.append(f"⟦{piece}⟧" if trained else piece, "bold green" if trained else "dim")
    return text
