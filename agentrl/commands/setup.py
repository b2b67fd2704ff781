"""All of a recipe that can be loaded and checked in a moment, before any weights."""

import functools
import json
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from agentrl.chat import ChatFormat
from agentrl.commands.program import program_of
from agentrl.commands.run_as_model import with_whole_models
from agentrl.errors import ConfigError
from agentrl.identity.run_identity import chat_options, former_hashes, identity, watching_state
from agentrl.models.pretrained import context_length, load_config, load_processor, model_skeleton
from agentrl.planning.demand import check_ranks
from agentrl.planning.hardware import Hardware
from agentrl.planning.report import choices
from agentrl.planning.search import Planner
from agentrl.recipe import Recipe, importing_from
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import Program
from agentrl.runs.folder import RunFolder
from agentrl.settings import Settings
from agentrl.tasks import TaskSet
from agentrl.tasks.demands import DEMANDING_COLUMNS, Offer
from agentrl.trainers.algorithm import Algorithm, Overrides, algorithm_named
from agentrl.trainers.demonstrations.encoding import Demonstrations
from agentrl.trainers.torch.splits import Splits


@dataclass(kw_only=True)
class Setup:
    recipe: Recipe
    settings: Settings
    """The recipe's, with `max_tokens`, the engine and whatever else a plan decides filled in."""
    plans: Sequence[Plan]
    programs: dict[str, Program] = field(default_factory=dict)

    @classmethod
    @asynccontextmanager
    async def load(
        cls, recipe: Recipe, plans: Sequence[Plan], *, needs_reward: bool, trains: bool = False, out: Path | None = None
    ) -> AsyncIterator[Self]:
        """`out` is the folder that will be claimed, if any."""
        async with AsyncExitStack() as stack:
            recipe = stack.enter_context(with_whole_models(recipe, out))
            setup = cls(recipe=recipe, settings=_planned(recipe, trains), plans=plans)
            stack.enter_context(importing_from(recipe.import_folders))
            for each in plans:
                stack.enter_context(watching_state(recipe, each.tasks))
                for source in each.tasks.sources:
                    program = program_of(recipe, source, needs_reward=needs_reward)
                    setup.programs[each.program(str(source.name))] = program
                    stack.push_async_callback(program.aclose)
                    offer = Offer(template_kwargs=recipe.template_kwargs or {}, tools=await setup._check_tools(program))
                    each.tasks.vet(source, DEMANDING_COLUMNS, offer)
            yield setup

    @functools.cached_property
    def processor(self) -> PreTrainedTokenizerBase | ProcessorMixin:
        """Loaded on first use, since a run on an endpoint has none."""
        return load_processor(self.recipe.model, self.recipe.processor_kwargs)

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return self._chat_format_with("{}")

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.recipe, self.settings)

    async def demonstrations(self, rows: TaskSet) -> Demonstrations:
        """Rows to imitate, ready to be encoded as the recipe's episodes are."""
        agent = self.recipe.agent
        chat_format = functools.lru_cache(maxsize=32)(self._chat_format_with)  # each one probes the template
        return Demonstrations(
            rows=rows,
            chat_format=self.chat_format,
            chat_format_with=lambda variables: chat_format(json.dumps(variables, sort_keys=True)),
            tools=await agent.schemas() if isinstance(agent, AgentLoop) else [],
            max_tokens=self.settings.max_tokens,
        )

    @contextmanager
    def claim(
        self, command: str, path: Path, tasks: TaskSet | None, data: TaskSet | None = None
    ) -> Iterator[RunFolder]:
        """Lock a folder that is new, or holds a run that this command can go on with."""
        what = identity(command, self.recipe, tasks, data)
        what |= former_hashes(path, what, {"tasks": tasks, "data": data})
        with RunFolder.claim(path, what) as folder:
            if (done := folder.state().step) > self.settings.steps:
                raise ConfigError(
                    f"{folder.path} has trained {done} steps already, more than steps={self.settings.steps}"
                )
            folder.chat_options = chat_options(self.recipe)
            yield folder

    def _chat_format_with(self, variables: str) -> ChatFormat:
        """`variables` for the template, as JSON, are laid over the recipe's own."""
        recipe = self.recipe
        return ChatFormat(
            self.processor,
            chat_template=recipe.chat_template,
            template_kwargs={**(recipe.template_kwargs or {}), **json.loads(variables)},
            keep_reasoning=recipe.keep_reasoning,
            response_format=recipe.response_format,
        )

    async def _check_tools(self, program: Program) -> frozenset[str] | None:
        """Check that the template can show an agent's tools. Returns their names, if all are known beforehand."""
        if not isinstance(program.agent, AgentLoop):
            return None
        schemas = await program.agent.schemas()
        if not self.recipe.endpoint:
            self.chat_format.check(schemas)
        if program.agent.env or program.agent.task_tools:
            return None
        return frozenset(schema["function"]["name"] for schema in schemas)


def algorithm_of(recipe: Recipe, settings: Settings) -> Algorithm:
    overrides = Overrides(advantage=recipe.advantage, loss=recipe.loss, keep_group=recipe.keep_group)
    kind = algorithm_named(recipe.algorithm)
    return kind(config=settings, max_new_tokens=recipe.max_new_tokens, overrides=overrides)


def check_context(recipe: Recipe) -> int | None:
    """The longest episode: `max_tokens` if the model takes that many, or else the model's own limit."""
    limit = None if recipe.endpoint else context_length(load_config(recipe.model))
    if recipe.max_tokens and limit and recipe.max_tokens > limit:
        raise ConfigError(f"max_tokens is {recipe.max_tokens}, but {recipe.model} takes at most {limit} tokens")
    return recipe.max_tokens or limit


def _planned(recipe: Recipe, trains: bool) -> Settings:
    """On GPUs, fit the run to them, and say how."""
    if trains and recipe.splits():
        Splits.of(model_skeleton(recipe.model), recipe)  # refuses a model that cannot be split so
    hardware = Hardware.found(recipe)
    max_tokens = check_context(recipe)
    if recipe.endpoint or not hardware.gpus:
        if trains:
            check_ranks(recipe)
        return replace(recipe.settings, max_tokens=max_tokens, engine=recipe.engine_without_plan)
    needs = algorithm_of(recipe, recipe.settings).needs() if trains else None
    settings = Planner.of(recipe, needs, hardware).choose().settings
    print("plan:", ", ".join(choices(settings, recipe.settings)), file=sys.stderr)
    return settings
