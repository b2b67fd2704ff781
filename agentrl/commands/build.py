"""From a recipe to running parts: first the quick checks, then the model, the store and the workers."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from agentrl.chat import ChatFormat
from agentrl.cluster.shipped_code import Parcel
from agentrl.engines.protocol import Engine
from agentrl.errors import ConfigError
from agentrl.identity.run_identity import watching_state
from agentrl.models.hardware import ComputeThread, pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.models.pretrained import context_length, load_config, load_processor
from agentrl.recipe import Recipe, check_agent
from agentrl.rewards import Rewards
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.group import Rollouts
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.runs.engines import Engines
from agentrl.runs.folder import RunFolder, verify_model
from agentrl.runs.placement import compute_thread, load_policy, placed, serial_loop, share_threads
from agentrl.sampling import Sampling
from agentrl.server.host import SessionHost
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore, ShardedStore
from agentrl.tasks import Source, TaskSet
from agentrl.tasks.demands import DEMANDING_COLUMNS, Offer
from agentrl.trainers.backend import Backend, CriticBackend
from agentrl.trainers.frozen.reward_model import ModelScored, load_reward_model
from agentrl.trainers.torch.backend import TorchBackend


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
    trained = [recipe.tasks, recipe.data] if evaluation else None
    task_set = TaskSet.load(tasks, seed=recipe.seed, needs_prompt=needs_prompt, held_out_from=trained)
    size = recipe.eval_samples if evaluation else recipe.group_size
    return Plan(name=name, tasks=task_set, size=size, sampling=sampling)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All of a recipe that can be loaded and checked in a moment."""

    model: str
    settings: Settings
    processor: Any
    chat_format: Any
    """A `ChatFormat`. With an endpoint, this and the processor are None."""
    programs: Mapping[str, Program]
    recipe: Recipe
    plans: list[Plan]

    @classmethod
    @asynccontextmanager
    async def load(cls, recipe: Recipe, plans: list[Plan], *, needs_reward: bool) -> AsyncIterator[Self]:
        pick_device(recipe.device)
        verify_model(Path(recipe.model))
        limit = None if recipe.endpoint else context_length(load_config(recipe.model))
        if recipe.max_tokens and limit and recipe.max_tokens > limit:
            raise ConfigError(f"max_tokens is {recipe.max_tokens}, but {recipe.model} takes at most {limit} tokens")
        settings = Settings(**{spec.name: getattr(recipe, spec.name) for spec in fields(Settings)})
        processor = None if recipe.endpoint else load_processor(recipe.model, recipe.processor_kwargs)
        chat_format = None if recipe.endpoint else chat_format_of(recipe, processor)
        async with AsyncExitStack() as stack:
            programs = {}
            for each in plans:
                stack.enter_context(watching_state(recipe, each.tasks))
                for source in each.tasks.sources:
                    agent, reward = source.agent or recipe.agent, source.reward or recipe.reward
                    check_agent(agent)
                    if not reward and (recipe.reward_model or recipe.algorithm == "distill"):
                        reward = _no_task_reward
                    program = programs[each.program(str(source.name))] = Program(
                        agent=agent, rewards=Rewards.of(reward), needs_reward=needs_reward or bool(reward)
                    )
                    stack.push_async_callback(program.aclose)
                    tools = None
                    if isinstance(agent, AgentLoop):
                        if needs_reward and not reward and agent.env is None:
                            raise ConfigError("the recipe has no reward: give it `reward=`, or an env that has one")
                        schemas = await agent.schemas()
                        if chat_format:
                            chat_format.check(schemas)
                        if agent.env is None:
                            tools = frozenset(schema["function"]["name"] for schema in schemas)
                    offer = Offer(template_kwargs=recipe.template_kwargs or {}, tools=tools)
                    each.tasks.vet(source, DEMANDING_COLUMNS, offer)
            settings = replace(settings, max_tokens=recipe.max_tokens or limit)
            yield cls(
                model=recipe.model,
                settings=settings,
                processor=processor,
                chat_format=chat_format,
                programs=programs,
                recipe=recipe,
                plans=plans,
            )


@dataclass(frozen=True, kw_only=True)
class Runtime:
    episodes: Episodes
    rollouts: Rollouts
    engine: Engine
    worker: AgentLoopWorker | None
    """What runs the episodes, if they run in this process."""
    compute: ComputeThread
    backend: Backend | None
    scorer_gpus: int | None
    """For the actor of a teacher or a reward model. None keeps it in this process."""

    @classmethod
    @asynccontextmanager
    async def start(cls, setup: Setup, folder: RunFolder | None, *, train: bool) -> AsyncIterator[Self]:
        settings = setup.settings if train else replace(setup.settings, ranks=0, colocate=False)
        if settings.ranks and setup.recipe.backend:
            raise ConfigError("ranks runs the built-in backend, so the recipe cannot have its own")
        async with AsyncExitStack() as stack:
            cores = stack.enter_context(serial_loop())
            engines = await stack.enter_async_context(
                Engines.prepare(setup.recipe, settings, setup.processor, setup.plans, train=train)
            )
            host = await stack.enter_async_context(aclosing(SessionHost()))
            parcel = Parcel.of((setup.chat_format, setup.programs, host)) if settings.workers else None
            places = stack.enter_context(placed(setup.model, settings, train=train, built_in=not setup.recipe.backend))
            threads, engine_threads = share_threads(cores, settings, train=train)
            compute = stack.enter_context(closing(await compute_thread(threads)))

            in_driver = train and not (settings.ranks or setup.recipe.backend)
            policy = await compute.run(load_policy, setup.model, settings) if in_driver else None
            backend: Any = None
            if settings.ranks:
                from agentrl.trainers.torch.rank_group import RankGroup

                backend = RankGroup.start(setup.model, settings, places.ranks, threads=threads, loss=setup.recipe.loss)
                stack.callback(backend.close)
            await engines.load_here(compute, engine_threads, policy)
            if backend:
                await compute.run(backend.ready)
            elif train:
                backend = await compute.run(_load_backend, setup, policy)
            if settings.colocate:
                await compute.run(backend.offload)
            scorer = await load_reward_model(settings, compute, places.scorer_gpus) if settings.reward_model else None
            if scorer:
                stack.push_async_callback(scorer.aclose)

            if folder:
                folder.begin()
            sharded = settings.workers or settings.shards or settings.ranks
            opener = partial(ShardedStore.open, shards=settings.shards or 1) if sharded else LocalStore.open
            retention = int(settings.retention_gb * 1e9) if train else None  # otherwise the episodes are the output
            store = await opener(folder.store if folder else None, retention=retention)
            episodes = Episodes(await stack.enter_async_context(store))
            await episodes.drop_incomplete()
            path = folder.path.absolute() if folder else None
            engine = await stack.enter_async_context(engines.start(parcel, episodes, places, engine_threads, path))
            worker = None
            if not parcel:
                worker = AgentLoopWorker(engine, setup.chat_format, episodes, setup.programs, settings, host)
            rollouts: Rollouts = worker or engine
            if engines.servers and backend:
                fed = engines.servers.fed(rollouts, engine, backend, compute, path)
                rollouts = await stack.enter_async_context(fed)
            if scorer:
                rollouts = ModelScored(rollouts, episodes, scorer, settings.reference_column)
            parts: dict[str, Any] = {"compute": compute, "backend": backend, "scorer_gpus": places.scorer_gpus}
            yield cls(episodes=episodes, rollouts=rollouts, engine=engine, worker=worker, **parts)


def chat_format_of(recipe: Recipe, processor: Any, variables: Mapping[str, Any] | None = None) -> ChatFormat:
    """The recipe's chat format. `variables` for the template are laid over the recipe's own."""
    return ChatFormat(
        processor,
        chat_template=recipe.chat_template,
        template_kwargs={**(recipe.template_kwargs or {}), **(variables or {})},
        keep_reasoning=recipe.keep_reasoning,
        response_format=recipe.response_format,
    )


def _load_backend(setup: Setup, policy: Policy | None) -> Backend:
    settings, make = setup.settings, setup.recipe.backend
    if make is None:
        assert policy is not None
        return TorchBackend.of(policy, pick_dtype(policy.device, settings.dtype), settings)
    backend, protocol = make(setup.model, settings), CriticBackend if settings.algorithm == "ppo" else Backend
    if missing := [name for name in dir(protocol) if not name.startswith("_") and not hasattr(backend, name)]:
        raise ConfigError(f"the backend has no {', '.join(missing)}, which {settings.algorithm} needs")
    if settings.colocate and not hasattr(backend, "offload"):
        raise ConfigError("the backend has no offload, which colocate needs")
    return backend


async def _no_task_reward(trajectory: Any, task: Any) -> float:
    """Lets an episode count as scored where a model, and no function, judges it."""
    return 0.0
