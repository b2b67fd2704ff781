"""`agentrl.rescore`: a run's stored episodes under another reward."""

import asyncio
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

from agentrl.commands.program import gives_rewards, program_of
from agentrl.concurrency import run_blocking
from agentrl.errors import ConfigError
from agentrl.identity.code_fingerprint import noticing_state
from agentrl.identity.run_identity import rescoring_identity
from agentrl.recipe import Recipe, importing_from
from agentrl.rollouts.failure_watch import FailureWatch
from agentrl.rollouts.group import Group, GroupRunner, Job
from agentrl.rollouts.group_scorer import GroupScorer
from agentrl.rollouts.report import require_a_result, summarize
from agentrl.rollouts.rescoring import Rescorer, rank_changes
from agentrl.rollouts.schedule import by_group
from agentrl.rollouts.summary import Summary
from agentrl.rollouts.window import as_finished
from agentrl.runs.display import Display
from agentrl.runs.files import publishing
from agentrl.runs.folder import RunFolder
from agentrl.store import Episode, Episodes, LocalStore, read_episodes
from agentrl.tasks import Source
from agentrl.tasks.task_set import named_sources
from agentrl.tasks.values import content_hash

Folder = str | PathLike[str]

SHOWN_CHANGES = 10


def rescore(
    recipe: Recipe, folder: Folder, out: Folder, *, env_reward: bool | None = None, **overrides: Any
) -> dict[str, Any]:
    """Copy the episodes of the run in `folder` to `out`, scored by the recipe's reward. The same call resumes.

    `env_reward` says whether what the env or agent gave still counts. By default it does, if the recipe has an env
    or an agent of its own. Returns the metrics, and as `rank_changes` the groups whose order has changed.
    """
    return run_blocking(arescore(recipe, folder, out, env_reward=env_reward, **overrides))


async def arescore(
    recipe: Recipe, folder: Folder, out: Folder, *, env_reward: bool | None = None, **overrides: Any
) -> dict[str, Any]:
    recipe = recipe.override(**overrides)
    old = RunFolder.open(folder)
    if Path(out).resolve().is_relative_to(old.path.resolve()):
        raise ConfigError(f"rescore leaves {old.path} as it is: choose a folder outside it")
    played = _Played.read(old)
    is_held_out = played.is_evaluation and recipe.eval_tasks is not None
    sources = _sources(recipe.eval_tasks if is_held_out else recipe.tasks, played.sources)
    async with AsyncExitStack() as stack:
        stack.enter_context(importing_from(recipe.import_folders))
        programs = {name: program_of(recipe, source, needs_reward=True) for name, source in sources.items()}
        for program in programs.values():
            stack.push_async_callback(program.rewards.aclose)
        keeps = {
            name: gives_rewards(each.agent) if env_reward is None else env_reward for name, each in programs.items()
        }
        rewards = [source.reward or recipe.reward for source in sources.values()]
        stack.enter_context(noticing_state("reward", rewards))
        identity = rescoring_identity(recipe, rewards, old.identity)
        identity |= {"episodes": {"hash": played.digest}, "env_reward": list(keeps.values())}
        new = stack.enter_context(RunFolder.claim(Path(out), identity))
        display = stack.enter_context(Display(len(played.sizes), "group", stderr=True))
        with_reward_model = await _load_reward_model(recipe, stack)
        new.begin()
        episodes = Episodes(await stack.enter_async_context(await LocalStore.open(new.store, retention=None)))
        await episodes.drop_incomplete()

        async def score_group(members: list[Episode]) -> Group:
            first = members[0]
            source = first.tags["source"]
            scorer = GroupScorer(programs[source].rewards, needs_reward=True, retries=recipe.retries)
            runner = Rescorer(played=members, scorer=scorer, keeps_env_reward=keeps[source], episodes=episodes)
            job = Job(
                group=first.tags["group"],
                task=first.task,
                source=source,
                program=source,
                size=len(members),
                sampling=recipe.episode_sampling(),
            )
            group = await with_reward_model(runner, episodes).run_group(job)
            # A group stays open if its judge was down, so that the same command tries it again.
            if not any("rewards" in each and each["reward"] is None for each in group.episodes.values()):
                await episodes.archive(group.episodes)
            return group

        done = await _finished_groups(new.store, episodes, played.sizes)
        groups = list(done.values())
        watch = FailureWatch(has_run=True)
        launches = (asyncio.create_task(score_group(members)) for members in played.groups(without=done))
        width = math.ceil(recipe.episodes_at_once / max(played.sizes.values()))
        async for finished in await stack.enter_async_context(aclosing(as_finished(launches, width))):
            for task in finished:
                groups.append(task.result())
                watch.warn(groups[-1])
                display.task(len(groups), groups[-1], None)
        require_a_result(groups)
        return _report(groups, played, new, display)


@dataclass(frozen=True, kw_only=True)
class _Played:
    """What a run's store holds. The episodes themselves are read again as they are needed."""

    store: Path
    rewards: dict[str, float | None]
    """By key."""
    sizes: Counter[str]
    """By group."""
    sources: set[str]
    is_evaluation: bool
    digest: str

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        rewards = {}
        hashes = {}
        sizes: Counter[str] = Counter()
        sources = set()
        is_evaluation = False
        trains = run.identity.get("command") in ("train", "serve --train")
        for episode in read_episodes(run.store):
            if _is_of_evaluation(episode):
                if trains:  # They only pass through its store. A copy would let `sft` train on held-out tasks.
                    continue
                is_evaluation = True
            rewards[episode.key] = episode.trajectory.reward
            hashes[episode.key] = content_hash([episode.trajectory.messages, episode.trajectory.reward])
            sizes[episode.tags["group"]] += 1
            sources.add(episode.tags["source"])
        if not rewards:
            raise ConfigError(f"{run.path} has no stored episodes")
        digest = content_hash(sorted(hashes.items()))
        return cls(
            store=run.store, rewards=rewards, sizes=sizes, sources=sources, is_evaluation=is_evaluation, digest=digest
        )

    def groups(self, without: Collection[str]) -> Iterator[list[Episode]]:
        """Each group as soon as it has been read whole, in the order that its episodes were launched."""
        waiting: defaultdict[str, list[Episode]] = defaultdict(list)
        for episode in read_episodes(self.store):
            name = episode.tags["group"]
            if episode.key in self.rewards and name not in without:
                waiting[name].append(episode)
                if len(waiting[name]) == self.sizes[name]:
                    yield sorted(waiting.pop(name), key=lambda each: _key_order(each.key))


def _key_order(key: str) -> list[tuple[int, str]]:
    """Puts episode 10 after episode 9."""
    return [(len(part), part) for part in key.split("/")]


def _is_of_evaluation(episode: Episode) -> bool:
    is_clients = "to_train" in episode.tags  # a server's clients name their groups as they like
    return episode.tags["group"].startswith("eval-") and not is_clients


def _sources(tasks: Any, stored: set[str]) -> dict[str, Source]:
    """The source among a recipe's `tasks` for each name that stored episodes have. No task is loaded."""
    own = {str(source.name): source for source in named_sources(tasks)} if tasks is not None else {}
    if len(own) == len(stored) == 1:
        return dict.fromkeys(stored, *own.values())
    if (unknown := stored - own.keys()) and any(source.reward for source in own.values()):
        raise ConfigError(f"some episodes are from the source {min(unknown)!r}, but the recipe's are {list(own)}")
    return {name: own.get(name, Source(None, name=name)) for name in sorted(stored)}


async def _load_reward_model(recipe: Recipe, stack: AsyncExitStack) -> Callable[[GroupRunner, Episodes], GroupRunner]:
    """Gives a function that adds the recipe's reward model, if it has one, to a runner. Only that needs torch."""
    if not recipe.reward_model:
        return lambda runner, _: runner
    from agentrl.models.hardware import ComputeThread
    from agentrl.trainers.frozen.host import FrozenHost
    from agentrl.trainers.frozen.reward_model import RewardModel, RewardModelRunner

    host = FrozenHost(recipe.settings, stack.enter_context(closing(ComputeThread())))
    score = await stack.enter_async_context(host.load(RewardModel, recipe.reward_model))
    return lambda runner, episodes: RewardModelRunner(runner, episodes, score, recipe.reference_column)


async def _finished_groups(store: Path, episodes: Episodes, sizes: Mapping[str, int]) -> dict[str, Group]:
    """The groups that an earlier call archived whole."""
    archived = {each.key: cast(Summary, each.tags) for each in await episodes.archived(store)}
    return {name: Group(episodes=found) for name, found in by_group(archived).items() if len(found) == sizes[name]}


def _report(groups: list[Group], played: _Played, new: RunFolder, display: Display) -> dict[str, Any]:
    """Write and show the changes of rank. Returns them with the metrics."""
    changes = [row for group in groups for row in rank_changes(group, played.rewards)]
    changes.sort(key=lambda row: _key_order(row["group"]))
    file = new.path / "rank_changes.jsonl"
    with publishing(file) as draft:
        draft.write_text("".join(json.dumps(row) + "\n" for row in changes))
    for row in changes[:SHOWN_CHANGES]:
        before = " ".join(str(episode["old_rank"]) for episode in row["episodes"])
        after = " ".join(str(episode["rank"]) for episode in row["episodes"])
        role = f" as {row['role']}" if row["role"] else ""
        display.say(f"{row['group']}{role}: ranks {before} -> {after}")
    changed = len({row["group"] for row in changes})
    display.say(f"ranks changed in {changed} of {len(groups)} groups, which {file} lists")
    old = summarize([group.with_rewards(played.rewards) for group in groups])
    comparison = {"old_reward": old["reward"], "groups": len(groups)}
    return summarize(groups) | comparison | {"changed_groups": changed, "rank_changes": changes}
