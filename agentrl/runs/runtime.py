"""From a recipe to running parts: first the quick checks, then the model, the store and the workers."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from agentrl.chat import ChatFormat
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread, keep_freed_memory, pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.models.pretrained import context_length, load_config, load_processor
from agentrl.recipe import Recipe, check_agent
from agentrl.rewards import Rewards
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.group import Rollouts
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.sampling import Sampling
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.tasks import Source, TaskSet
from agentrl.trainers.run_folder import RunFolder
from agentrl.trainers.torch_backend import TorchBackend


def plan(recipe: Recipe, name: str, tasks: Any, *, evaluation: bool = False, keep: bool = True) -> Plan:
    def needs_prompt(source: Source) -> bool:
        agent = source.agent or recipe.agent
        return isinstance(agent, AgentLoop) and agent.env is None

    sampling = Sampling(
        temperature=recipe.eval_temperature if evaluation else recipe.temperature,
        top_p=recipe.top_p,
        max_new_tokens=recipe.max_new_tokens,
        seed=recipe.seed,
    )
    task_set = TaskSet.load(tasks, seed=recipe.seed, needs_prompt=needs_prompt)
    return Plan(name=name, tasks=task_set, size=1 if evaluation else recipe.group_size, sampling=sampling, keep=keep)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All of a recipe that can be loaded and checked in a moment."""

    model: str
    settings: Settings
    processor: Any
    chat_format: ChatFormat
    programs: Mapping[str, Program]

    @classmethod
    @asynccontextmanager
    async def load(cls, recipe: Recipe, plans: list[Plan], *, needs_reward: bool) -> AsyncIterator[Self]:
        pick_device(recipe.device)
        limit = context_length(load_config(recipe.model))
        if recipe.max_tokens and limit and recipe.max_tokens > limit:
            raise ConfigError(f"max_tokens is {recipe.max_tokens}, but {recipe.model} takes at most {limit} tokens")
        settings = Settings(**{spec.name: getattr(recipe, spec.name) for spec in fields(Settings)})
        processor = load_processor(recipe.model, recipe.processor_kwargs)
        chat_format = ChatFormat(
            processor,
            chat_template=recipe.chat_template,
            template_kwargs=recipe.template_kwargs,
            keep_reasoning=recipe.keep_reasoning,
            response_format=recipe.response_format,
        )
        async with AsyncExitStack() as stack:
            programs = {}
            for each in plans:
                for source in each.tasks.sources:
                    agent, reward = source.agent or recipe.agent, source.reward or recipe.reward
                    check_agent(agent)
                    program = programs[each.program(str(source.name))] = Program(
                        agent=agent, rewards=Rewards.of(reward)
                    )
                    stack.push_async_callback(program.aclose)
                    if isinstance(agent, AgentLoop):
                        if needs_reward and not reward and agent.env is None:
                            raise ConfigError("the recipe has no reward: give it `reward=`, or an env that has one")
                        chat_format.check(await agent.schemas())
            settings = replace(settings, max_tokens=recipe.max_tokens or limit)
            yield cls(
                model=recipe.model, settings=settings, processor=processor, chat_format=chat_format, programs=programs
            )


@dataclass(frozen=True, kw_only=True)
class Runtime:
    episodes: Episodes
    rollouts: Rollouts
    compute: ComputeThread
    backend: TorchBackend | None

    @classmethod
    @asynccontextmanager
    async def start(cls, setup: Setup, folder: RunFolder | None, *, train: bool) -> AsyncIterator[Self]:
        settings = setup.settings
        async with AsyncExitStack() as stack:
            compute = stack.enter_context(closing(ComputeThread()))
            # Only asynchronous training has the engine and the trainer at work together.
            decoding = stack.enter_context(closing(ComputeThread())) if train and settings.max_lag else compute
            policy, backend = await compute.run(_load, setup, train)
            engine = await decoding.run(
                lambda: EmbeddedEngine.of(
                    policy.copy() if train else policy, cache_gb=settings.cache_gb, compute=decoding
                )
            )
            if folder:
                folder.begin()
            retention = int(settings.retention_gb * 1e9)
            store = await LocalStore.open(folder.store if folder else None, retention=retention)
            episodes = Episodes(await stack.enter_async_context(store))
            worker = AgentLoopWorker(engine, setup.chat_format, episodes, setup.programs, settings)
            yield cls(episodes=episodes, rollouts=worker, compute=compute, backend=backend)


def _load(setup: Setup, train: bool) -> tuple[Policy, TorchBackend | None]:
    settings = setup.settings
    device = pick_device(settings.device)
    if device.type == "cpu":
        keep_freed_memory()
    policy = Policy.load(setup.model, device, train_vision=settings.train_vision)
    dtype = pick_dtype(device, settings.dtype)
    if train:
        return policy, TorchBackend.of(policy, dtype, settings)
    policy.cast(dtype)
    return policy, None
