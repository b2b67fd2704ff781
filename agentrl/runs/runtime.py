"""From a recipe to running parts: first the quick checks, then the model, the store and the workers."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from agentrl.chat import ChatFormat
from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread, pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.models.pretrained import context_length, load_config, load_processor
from agentrl.recipe import Recipe, check_agent
from agentrl.rewards import Rewards
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.group import Rollouts
from agentrl.rollouts.parcel import Parcel
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.runs.placement import (
    compute_thread,
    gpus_per_engine,
    load_engine,
    load_policy,
    load_replica,
    sheltered_ray,
)
from agentrl.sampling import Sampling
from agentrl.server.host import SessionHost
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore, ShardedStore
from agentrl.tasks import Source, TaskSet
from agentrl.trainers.backend import Backend, CriticBackend
from agentrl.trainers.reward_model import ModelScored, RewardModel
from agentrl.trainers.run_folder import RunFolder
from agentrl.trainers.torch_backend import TorchBackend


def plan(recipe: Recipe, name: str, tasks: Any, *, evaluation: bool = False) -> Plan:
    def needs_prompt(source: Source) -> bool:
        agent = source.agent or recipe.agent
        return isinstance(agent, AgentLoop) and agent.env is None

    sampling = Sampling(
        temperature=recipe.evaluation_temperature if evaluation else recipe.temperature,
        top_p=recipe.top_p,
        max_new_tokens=recipe.max_new_tokens,
        seed=recipe.seed,
    )
    task_set = TaskSet.load(tasks, seed=recipe.seed, needs_prompt=needs_prompt)
    size = recipe.eval_samples if evaluation else recipe.group_size
    return Plan(name=name, tasks=task_set, size=size, sampling=sampling)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All of a recipe that can be loaded and checked in a moment."""

    model: str
    settings: Settings
    processor: Any
    chat_format: ChatFormat
    programs: Mapping[str, Program]
    recipe: Recipe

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
            template_kwargs=dict(recipe.template_kwargs or {}),
            keep_reasoning=recipe.keep_reasoning,
            response_format=recipe.response_format,
        )
        async with AsyncExitStack() as stack:
            programs = {}
            for each in plans:
                for source in each.tasks.sources:
                    agent, reward = source.agent or recipe.agent, source.reward or recipe.reward
                    check_agent(agent)
                    if not reward and (recipe.reward_model or recipe.algorithm == "distill"):
                        reward = _no_task_reward
                    program = programs[each.program(str(source.name))] = Program(
                        agent=agent, rewards=Rewards.of(reward), needs_reward=needs_reward or bool(reward)
                    )
                    stack.push_async_callback(program.aclose)
                    if isinstance(agent, AgentLoop):
                        if needs_reward and not reward and agent.env is None:
                            raise ConfigError("the recipe has no reward: give it `reward=`, or an env that has one")
                        chat_format.check(await agent.schemas())
            settings = replace(settings, max_tokens=recipe.max_tokens or limit)
            yield cls(
                model=recipe.model,
                settings=settings,
                processor=processor,
                chat_format=chat_format,
                programs=programs,
                recipe=recipe,
            )


@dataclass(frozen=True, kw_only=True)
class Runtime:
    episodes: Episodes
    rollouts: Rollouts
    compute: ComputeThread
    backend: Backend | None

    @classmethod
    @asynccontextmanager
    async def start(cls, setup: Setup, folder: RunFolder | None, *, train: bool) -> AsyncIterator[Self]:
        settings, threads = setup.settings, torch.get_num_threads()
        together = train and settings.max_lag > 0
        # Only asynchronous training has the engine and the trainer at work together, each on half of the cores.
        trainer_threads = max(1, threads // 2) if together else threads
        engine_threads = max(1, (threads - trainer_threads * together) // settings.engines)
        async with AsyncExitStack() as stack:
            stack.callback(torch.set_num_threads, threads)
            host = await stack.enter_async_context(aclosing(SessionHost()))
            parcel = Parcel.of((setup.chat_format, setup.programs, host)) if settings.workers else None
            on_ray = bool(settings.workers or settings.shards)
            if on_ray:
                stack.enter_context(sheltered_ray(settings.ray_address))
            elif settings.ray_address:
                raise ConfigError("ray_address needs workers or shards: without them nothing runs on Ray")
            compute = stack.enter_context(closing(await compute_thread(trainer_threads)))
            policy = (
                await compute.run(load_policy, setup.model, settings) if train and not setup.recipe.backend else None
            )
            if parcel:
                gpus = stack.enter_context(gpus_per_engine(settings, pick_device(settings.device) if train else None))
            else:
                decoding = stack.enter_context(closing(await compute_thread(engine_threads))) if together else compute
                engine = await load_engine(setup.model, settings, decoding, policy)
            backend = await compute.run(_load_backend, setup, policy) if train else None
            reward_model = await compute.run(RewardModel.load, settings) if settings.reward_model else None
            if folder:
                folder.begin()
            opener = partial(ShardedStore.open, shards=settings.shards or 1) if on_ray else LocalStore.open
            store = await opener(folder.store if folder else None, retention=int(settings.retention_gb * 1e9))
            episodes = Episodes(await stack.enter_async_context(store))
            rollouts: Rollouts
            if parcel:
                from agentrl.rollouts.manager import AgentLoopManager

                model = str(Path(setup.model).absolute()) if Path(setup.model).is_dir() else setup.model
                load = partial(load_replica, model, replace(settings, device="auto" if gpus else "cpu"), engine_threads)
                manager = AgentLoopManager.start(load, parcel, episodes, settings, gpus_per_engine=gpus)
                rollouts = await stack.enter_async_context(manager)
            else:
                rollouts = AgentLoopWorker(engine, setup.chat_format, episodes, setup.programs, settings, host)
            if reward_model:
                rollouts = ModelScored(rollouts, episodes, reward_model, compute, settings.reference_column)
            yield cls(episodes=episodes, rollouts=rollouts, compute=compute, backend=backend)


def _load_backend(setup: Setup, policy: Policy | None) -> Backend:
    settings, make = setup.settings, setup.recipe.backend
    if make is None:
        assert policy is not None
        return TorchBackend.of(policy, pick_dtype(policy.device, settings.dtype), settings)
    backend, protocol = make(setup.model, settings), CriticBackend if settings.algorithm == "ppo" else Backend
    if missing := [name for name in dir(protocol) if not name.startswith("_") and not hasattr(backend, name)]:
        raise ConfigError(f"the backend has no {', '.join(missing)}, which {settings.algorithm} needs")
    return backend


async def _no_task_reward(trajectory: Any, task: Any) -> float:
    """Lets an episode count as scored where a model, and no function, judges it."""
    return 0.0
