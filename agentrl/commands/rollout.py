"""`agentrl.rollout` and `agentrl.evaluate`: one pass over the tasks, with no training."""

from contextlib import AsyncExitStack, aclosing
from os import PathLike
from pathlib import Path
from typing import Any, cast

from agentrl.commands.build import start_sampling
from agentrl.commands.inputs import plan
from agentrl.commands.setup import Setup
from agentrl.concurrency import run_blocking
from agentrl.identity.generators import GeneratorRecord
from agentrl.identity.run_identity import with_recorded_defaults
from agentrl.recipe import Recipe
from agentrl.rollouts.group import Group
from agentrl.rollouts.report import held_out_summary, require_a_result, summarize
from agentrl.rollouts.schedule import Plan, by_group, launch_order, one_pass
from agentrl.rollouts.summary import Summary, stored_summaries, whole_episodes
from agentrl.runs.display import Display
from agentrl.store import Episodes, read_episodes
from agentrl.trajectory import Trajectory

Out = str | PathLike[str] | None


def rollout(recipe: Recipe, out: Out = None, **overrides: Any) -> list[Trajectory]:
    """`group_size` episodes of each task, in task order. With `out` they are stored too, and the pass can resume.

    An episode with several trained seats gives a trajectory for each.
    """
    return run_blocking(arollout(recipe, out, **overrides))


async def arollout(recipe: Recipe, out: Out = None, **overrides: Any) -> list[Trajectory]:
    found: dict[str, Trajectory] = {}
    await roll_out(recipe.override(**overrides), out, found)
    return [found[key] for key in sorted(found, key=launch_order)]


async def roll_out(recipe: Recipe, out: Out, found: dict[str, Trajectory] | None = None) -> dict[str, Any]:
    """Returns the metrics. Memory holds the trajectories only if `found` is given."""
    recipe = with_recorded_defaults(recipe, out)
    groups = await _pass(recipe, plan(recipe, "rollout", recipe.tasks), out, found, needs_reward=False)
    return summarize(groups)


def evaluate(recipe: Recipe, out: Out = None, **overrides: Any) -> dict[str, Any]:
    """The metrics of `eval_samples` episodes of each of `eval_tasks`, or of `tasks` if there are none."""
    return run_blocking(aevaluate(recipe, out, **overrides))


async def aevaluate(recipe: Recipe, out: Out = None, **overrides: Any) -> dict[str, Any]:
    # Whoever passes these to an evaluation means them for it.
    aliases = {f"eval_{name}": overrides[name] for name in ("tasks", "temperature") if name in overrides}
    recipe = with_recorded_defaults(recipe.override(**aliases | overrides), out)
    tasks = recipe.tasks if recipe.eval_tasks is None else recipe.eval_tasks
    held_out = plan(recipe, "eval", tasks, evaluation=True)
    return held_out_summary(await _pass(recipe, held_out, out, None, needs_reward=True), recipe.pass_reward)


async def _pass(
    recipe: Recipe, tasks: Plan, out: Out, found: dict[str, Trajectory] | None, needs_reward: bool
) -> list[Group]:
    async with AsyncExitStack() as stack:
        path = Path(out) if out else None
        setup = await stack.enter_async_context(Setup.load(recipe, [tasks], needs_reward=needs_reward, out=path))
        folder = stack.enter_context(setup.claim(tasks.name, path, tasks.tasks)) if path else None
        generators = GeneratorRecord(folder.path, tasks.tasks) if folder else None
        if generators:
            generators.check()
        warnings = folder.warnings if folder else None
        display = Display(tasks.tasks.size, "task", warnings, stderr=True)  # stdout is for the metrics
        stack.enter_context(display)
        runtime = await stack.enter_async_context(start_sampling(setup, folder))
        episodes = runtime.episodes
        done = await _finished_groups(folder.store, episodes, tasks.size, found) if folder else {}
        unfinished = await stored_summaries(episodes)
        groups = [Group(episodes=tags) for tags in done.values()]
        async for group in await stack.enter_async_context(aclosing(one_pass(tasks, runtime.runner, unfinished, done))):
            groups.append(group)
            if generators:
                generators.save()
            finished = {each.key: each.trajectory for each in await episodes.get(group.episodes)}
            display.task(len(groups), group, next(iter(finished.values()), None))
            if found is not None:
                found |= finished
            # A group stays open if an episode was left out, so that the same command tries that one again.
            if not folder:
                await episodes.delete(group.episodes)
            elif group.is_complete:
                await episodes.archive(group.episodes)
        if found and not recipe.endpoint:
            for trajectory in found.values():
                trajectory.read_by(setup.processor)
        require_a_result(groups)
        return groups


async def _finished_groups(
    store: Path, episodes: Episodes, size: int, found: dict[str, Trajectory] | None
) -> dict[str, dict[str, Summary]]:
    """The groups that an earlier pass archived whole. A group that has lost episodes is opened again."""
    archived = {}
    for episode in await episodes.archived(store):
        archived[episode.key] = cast(Summary, episode.tags)
        if found is not None:
            found[episode.key] = episode.trajectory
    finished = {name: tags for name, tags in by_group(archived).items() if len(whole_episodes(tags)) == size}
    if survivors := {key for key, tags in archived.items() if tags["group"] not in finished}:
        for episode in read_episodes(store):
            if episode.key in survivors:
                await episodes.put(episode.key, episode.trajectory, episode.task, episode.tags)
    return finished
