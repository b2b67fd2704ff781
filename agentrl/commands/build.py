"""From a recipe to running parts. Whatever can be refused quickly comes before any model loads."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial

from agentrl.cluster import ray_cluster
from agentrl.cluster.placement import EngineDemand, GpuLayout, Places, trains_apart
from agentrl.cluster.shipped_code import ShippedCode
from agentrl.commands.setup import Setup
from agentrl.engines.pool import EnginePool, LocalReplica, Replica, Replicas
from agentrl.engines.provider import EngineProvider, EngineSpec, provider_named
from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread, pick_device
from agentrl.models.policy import Policy
from agentrl.models.process import serial_loop, tuned_for
from agentrl.planning.demand import demand_of
from agentrl.rollouts.endpoint import Endpoint, EndpointSession
from agentrl.rollouts.group import GroupRunner
from agentrl.rollouts.session import Session
from agentrl.rollouts.worker import AgentLoopWorker, NewSession
from agentrl.runs.folder import RunFolder
from agentrl.server.session_host import SessionHost
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore, ShardedStore
from agentrl.trainers.backend import check_backend
from agentrl.trainers.frozen.host import FrozenHost
from agentrl.trainers.frozen.reward_model import RewardModel, RewardModelRunner, Score
from agentrl.trainers.learner import Learner, LocalLearner
from agentrl.trainers.overlap import overlap_obstacle
from agentrl.trainers.torch.backend import TorchBackend, load_policy
from agentrl.trainers.torch.local_learner import TorchLearner


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What samples and stores episodes."""

    episodes: Episodes
    runner: GroupRunner


@dataclass(frozen=True, kw_only=True)
class TrainingRuntime(Runtime):
    engines: EnginePool
    learner: Learner
    frozen: FrozenHost
    may_overlap: bool
    """Whether a synchronous step's passes may run while its episodes do."""


@asynccontextmanager
async def start_sampling(setup: Setup, folder: RunFolder | None) -> AsyncIterator[Runtime]:
    async with AsyncExitStack() as stack:
        run = _Startup(setup, replace(setup.settings, ranks=0, colocate=False), folder, stack, trains=False)
        if setup.settings.endpoint:
            if setup.settings.workers:
                raise ConfigError("episodes on an endpoint run in this process, so it takes no workers")
            connecting = Endpoint.connect(setup.recipe.model, setup.settings, setup.plans[0].sampling)
            new_session = partial(EndpointSession, await stack.enter_async_context(connecting))
            build = run.place(EngineDemand())
            score = await build.load_reward_model()
            episodes = await run.open_store()
            runner = build.worker(new_session, episodes)
        else:
            provider = await run.connect()
            build = run.place(provider.demand(run.settings))
            replica = await build.local_replica(provider, like=None)
            score = await build.load_reward_model()
            episodes = await run.open_store()
            _, runner = await build.engines(provider, replica, episodes, learner=None)
        yield Runtime(episodes=episodes, runner=build.with_reward_model(runner, episodes, score))


@asynccontextmanager
async def start_training(setup: Setup, folder: RunFolder | None) -> AsyncIterator[TrainingRuntime]:
    async with AsyncExitStack() as stack:
        run = _Startup(setup, setup.settings, folder, stack, trains=True)
        provider = await run.connect()
        build = run.place(provider.demand(run.settings))
        learner, replica = await build.learner_and_replica(provider)
        if setup.settings.colocate:
            await learner.offload()
        score = await build.load_reward_model()
        episodes = await run.open_store()
        engines, runner = await build.engines(provider, replica, episodes, learner)
        runner = build.with_reward_model(runner, episodes, score)
        yield TrainingRuntime(
            episodes=episodes,
            runner=runner,
            engines=engines,
            learner=learner,
            frozen=build.frozen,
            may_overlap=build.may_overlap,
        )


@dataclass(frozen=True)
class _Startup:
    """A run that is starting. Each part goes on the stack, which stops them in reverse.

    Ray is optional, and so is imported late.
    """

    setup: Setup
    settings: Settings
    folder: RunFolder | None
    stack: AsyncExitStack
    trains: bool

    async def connect(self) -> EngineProvider:
        """Check the engine's settings and connect to it."""
        recipe = self.setup.recipe
        spec = EngineSpec(
            model=recipe.model,
            config=self.settings,
            processor=self.setup.processor,
            processor_kwargs=dict(recipe.processor_kwargs or {}),
            max_tokens=self.settings.max_tokens,
            trains=self.trains,
            sampling=self.settings.episode_sampling(),
            lora_rank=recipe.lora_rank,
            adapter_suffices=recipe.lora_rank > 0 and not (recipe.train_vision or recipe.backend),
        )
        provider = await self.stack.enter_async_context(aclosing(provider_named(self.settings.engine)(spec)))
        await provider.connect()
        return provider

    def place(self, engines: EngineDemand) -> "_Builder":
        """Join Ray if anything runs on it, hold the run's GPUs, and share out the cores."""
        setup = self.setup
        settings = self.settings
        host = SessionHost()
        code = ShippedCode.of((setup.chat_format, setup.programs, host)) if settings.workers else None
        demand = demand_of(settings, engines, trains=self.trains)
        layout = GpuLayout()
        places = Places()
        if settings.workers or settings.shards or settings.ranks or engines.actors:
            self.stack.enter_context(ray_cluster(settings.ray_address))
            from agentrl.cluster.reservation import cluster_layout, reserve

            layout = cluster_layout(demand)
            places = self.stack.enter_context(reserve(demand, layout))
        elif settings.ray_address:
            raise ConfigError("ray_address needs workers or shards, or ranks or vLLM: nothing else runs on Ray")
        if self.trains or engines.in_driver or settings.reward_model:
            self.stack.enter_context(tuned_for(pick_device(settings.device)))
        cores = self.stack.enter_context(serial_loop())
        # A trainer and engines that are asked to work together each get half.
        trainer_cores = max(1, cores // 2) if self.trains and (settings.max_lag or settings.overlap) else 0
        compute = self.stack.enter_context(closing(ComputeThread(trainer_cores or cores)))
        self.stack.push_async_callback(host.aclose)
        return _Builder(
            run=self,
            places=places,
            engine_demand=engines,
            engine_threads=max(1, (cores - trainer_cores) // settings.engines),
            compute=compute,
            frozen=FrozenHost(settings, compute, places.frozen_gpus),
            host=host,
            code=code,
            may_overlap=self.trains and self._may_overlap(apart=trains_apart(demand, layout)),
        )

    def _may_overlap(self, *, apart: bool) -> bool:
        if self.settings.overlap is not None:
            return self.settings.overlap
        own_backend = bool(self.setup.recipe.backend)
        return apart and not overlap_obstacle(self.settings, type(self.setup.algorithm), own_backend=own_backend)

    async def open_store(self) -> Episodes:
        """This ties the folder to the recipe. So it comes after every model has loaded, or a typo would be kept."""
        settings = self.settings
        if self.folder:
            self.folder.begin(vars(settings))
        is_sharded = settings.workers or settings.shards or settings.ranks
        open_store = partial(ShardedStore.open, shards=settings.shards or 1) if is_sharded else LocalStore.open
        retention = int(settings.retention_gb * 1e9) if self.trains else None  # otherwise the episodes are the output
        store = await open_store(self.folder.store if self.folder else None, retention=retention)
        images = None if settings.endpoint else self.setup.chat_format.images
        episodes = Episodes(await self.stack.enter_async_context(store), images)
        self.stack.push_async_callback(store.compact)
        await episodes.drop_incomplete()
        return episodes


@dataclass(frozen=True, kw_only=True)
class _Builder:
    """Starts the parts of a run that has its devices."""

    run: _Startup
    places: Places
    engine_demand: EngineDemand
    engine_threads: int
    compute: ComputeThread
    frozen: FrozenHost
    host: SessionHost
    code: ShippedCode | None
    """What the workers run, if there are any."""
    may_overlap: bool

    async def local_replica(self, provider: EngineProvider, like: Policy | None) -> Replica | None:
        """Load the engine, unless it lives in actors."""
        if self.engine_demand.actors:
            return None
        compute = self.compute
        if self.run.settings.max_lag or self.may_overlap:  # it then samples while the trainer works
            compute = self.run.stack.enter_context(closing(ComputeThread(self.engine_threads)))
        return await provider.local_replica(compute, like)

    async def learner_and_replica(self, provider: EngineProvider) -> tuple[Learner, Replica | None]:
        settings = self.run.settings
        recipe = self.run.setup.recipe
        needs = self.run.setup.algorithm.needs()
        if settings.ranks:
            from agentrl.trainers.torch.rank_group import RankGroup
            from agentrl.trainers.torch.rank_learner import RankLearner

            ranks = RankGroup.start(self.places.ranks, threads=self.compute.threads or 1, loss=recipe.loss)
            self.run.stack.callback(ranks.close)
            ranks.load_model(recipe.model, settings, needs)
            replica = await self.local_replica(provider, like=None)  # while the ranks load
            await self.compute.run(ranks.ready)
            return RankLearner(ranks, self.compute), replica
        if recipe.backend:
            replica = await self.local_replica(provider, like=None)
            backend = await self.compute.run(recipe.backend, recipe.model, settings)
            check_backend(backend, needs, settings.algorithm, colocate=bool(settings.colocate))
            return LocalLearner(backend, self.compute, recipe.model), replica
        policy = await self.compute.run(load_policy, recipe.model, settings, needs)
        replica = await self.local_replica(provider, like=policy)  # before the backend changes the policy
        backend = await self.compute.run(TorchBackend.of, policy, settings, needs)
        return TorchLearner(backend, self.compute, recipe.model), replica

    async def load_reward_model(self) -> Score | None:
        name = self.run.settings.reward_model
        return await self.run.stack.enter_async_context(self.frozen.load(RewardModel, name)) if name else None

    async def engines(
        self, provider: EngineProvider, replica: Replica | None, episodes: Episodes, learner: Learner | None
    ) -> tuple[EnginePool, GroupRunner]:
        """Start any actors. Returns the pool of engines, and what runs groups on them."""
        run = self.run
        path = run.folder.path.absolute() if run.folder else None
        runner: GroupRunner | None = None
        replicas: Replicas
        if replica:
            replicas = LocalReplica(replica)
        else:
            from agentrl.cluster.supervisor import Supervisor
            from agentrl.engines.ray_replicas import RayReplicas
            from agentrl.rollouts.manager import AgentLoopManager

            supervisor = await run.stack.enter_async_context(aclosing(Supervisor()))
            loaders = provider.loaders(self.places, self.engine_threads, path)
            replicas = on_ray = RayReplicas(supervisor, loaders, self.places.engines)
            if self.code:
                workers = run.settings.workers
                manager = AgentLoopManager(supervisor, workers, on_ray.actors, self.code, episodes, run.settings)
                runner = await run.stack.enter_async_context(aclosing(manager))
            await supervisor.started()
        pool = await run.stack.enter_async_context(provider.pool(replicas, self.compute, learner, path))
        return pool, runner or self.worker(partial(Session, pool.engine, run.setup.chat_format), episodes)

    def worker(self, new_session: NewSession, episodes: Episodes) -> GroupRunner:
        return AgentLoopWorker(new_session, episodes, self.run.setup.programs, self.run.settings, self.host)

    def with_reward_model(self, runner: GroupRunner, episodes: Episodes, score: Score | None) -> GroupRunner:
        return RewardModelRunner(runner, episodes, score, self.run.settings.reference_column) if score else runner
