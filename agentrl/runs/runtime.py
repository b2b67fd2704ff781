"""From a recipe to running parts: first the quick checks, then the model, the store and the workers."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from agentrl.chat import ChatFormat
from agentrl.cluster import ray_cluster
from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread, pick_device, pick_dtype
from agentrl.models.pretrained import context_length, load_config, load_processor
from agentrl.recipe import Recipe, check_agent
from agentrl.rewards import Rewards
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.group import Rollouts
from agentrl.rollouts.parcel import Parcel
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.runs.placement import compute_thread, gpus_per_engine, load_engine, load_policy, load_replica
from agentrl.sampling import Sampling
from agentrl.server.host import SessionHost
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore, ShardedStore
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
                stack.enter_context(ray_cluster(settings.ray_address))
            elif settings.ray_address:
                raise ConfigError("ray_address needs workers or shards: without them nothing runs on Ray")
            compute = stack.enter_context(closing(await compute_thread(trainer_threads)))
            backend = await compute.run(_load_backend, setup) if train else None
            policy = backend.policy if backend else None
            if parcel:
                gpus = stack.enter_context(gpus_per_engine(settings, policy.device if policy else None))
            else:
                decoding = stack.enter_context(closing(await compute_thread(engine_threads))) if together else compute
                engine = await load_engine(setup.model, settings, decoding, policy)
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
            yield cls(episodes=episodes, rollouts=rollouts, compute=compute, backend=backend)


def _load_backend(setup: Setup) -> TorchBackend:
    policy = load_policy(setup.model, setup.settings)
    return TorchBackend.of(policy, pick_dtype(policy.device, setup.settings.dtype), setup.settings)
