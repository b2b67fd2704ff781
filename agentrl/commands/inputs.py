"""The tasks and demonstrations that a recipe names, opened."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from agentrl.errors import ConfigError
from agentrl.recipe import Recipe, importing_from
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.schedule import Plan
from agentrl.tasks import Source, TaskSet
from agentrl.tasks.overlap import warn_of_overlap
from agentrl.trainers.algorithm import algorithm_named
from agentrl.trainers.demonstrations.selection import Selection, open_demonstrations


def plan(recipe: Recipe, name: str, tasks: object, *, evaluation: bool = False) -> Plan:
    """Open some tasks, with the recipe's way of sampling them."""

    def needs_prompt(source: Source) -> bool:
        agent = source.agent or recipe.agent
        return isinstance(agent, AgentLoop) and agent.env is None

    temperature = _evaluation_temperature(recipe) if evaluation else recipe.temperature
    trained = [recipe.tasks, recipe.data] if evaluation else None
    with importing_from(recipe.import_folders):  # a generator runs from here on
        task_set = TaskSet.load(tasks, seed=recipe.seed, needs_prompt=needs_prompt, held_out_from=trained)
    return Plan(
        name=name,
        tasks=task_set,
        size=recipe.eval_samples if evaluation else recipe.group_size,
        sampling=replace(recipe.episode_sampling(), temperature=temperature),
        episodes_at_once=recipe.episodes_at_once,
    )


def _evaluation_temperature(recipe: Recipe) -> float:
    if recipe.eval_temperature is not None:
        return recipe.eval_temperature
    is_greedy = recipe.eval_samples == 1 and not algorithm_named(recipe.algorithm).has_own_signal()
    return 0.0 if is_greedy else recipe.temperature


@dataclass(frozen=True, kw_only=True)
class TrainingInputs:
    tasks: Plan | None
    held_out: Plan | None
    data: TaskSet | None
    eval_data: TaskSet | None
    reports: list[str]
    """How many of the demonstrations were kept."""

    @classmethod
    def load(cls, recipe: Recipe, *, with_tasks: bool = True) -> Self:
        """An algorithm that samples nothing takes the recipe's tasks as its demonstrations, if there are no others."""
        with importing_from(recipe.import_folders):
            return cls._load(recipe, with_tasks)

    @classmethod
    def _load(cls, recipe: Recipe, with_tasks: bool) -> Self:
        samples = algorithm_named(recipe.algorithm).samples
        tasks = plan(recipe, "train", recipe.tasks) if samples and with_tasks else None
        spec = recipe.tasks if recipe.data is None and not samples else recipe.data
        data = None if spec is None else open_demonstrations(spec, recipe.seed)
        trained = [recipe.tasks, recipe.data]
        eval_data = None if recipe.eval_data is None else open_demonstrations(recipe.eval_data, recipe.seed, trained)
        eval_tasks = recipe.eval_tasks
        if not samples and eval_tasks is not None and eval_data is None:
            with suppress(ConfigError):  # they are prompts to answer, not conversations to predict
                eval_data = open_demonstrations(eval_tasks, recipe.seed, trained)
                eval_tasks = None
        selection = Selection(pass_reward=recipe.pass_reward, keep_episode=recipe.keep_episode)
        data, eval_data = (selection.apply(rows) if rows else None for rows in (data, eval_data))
        held_out = None if eval_tasks is None else plan(recipe, "eval", eval_tasks, evaluation=True)
        if any(rows and rows.size is None for rows in (held_out and held_out.tasks, eval_data)):
            raise ConfigError(
                "held-out rows are read at every evaluation, so they need a length: pass a list or a file"
            )
        return cls(tasks=tasks, held_out=held_out, data=data, eval_data=eval_data, reports=selection.reports)

    @property
    def plans(self) -> list[Plan]:
        return [each for each in (self.tasks, self.held_out) if each]

    @property
    def trained(self) -> list[TaskSet]:
        return [rows for rows in (self.tasks and self.tasks.tasks, self.data) if rows]

    def warn_of_overlap(self) -> None:
        if self.held_out:
            warn_of_overlap(self.held_out.tasks, "eval_tasks", self.trained)
        if self.eval_data:
            warn_of_overlap(self.eval_data, "the held-out data", self.trained)
