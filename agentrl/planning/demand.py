"""What a run has to place on devices."""

from agentrl.cluster.placement import Demand, EngineDemand
from agentrl.errors import ConfigError
from agentrl.settings import Settings


def frozen_models(settings: Settings, *, trains: bool) -> list[str]:
    """The teacher and the reward model, where the run loads them itself."""
    teacher = settings.teacher if trains and not settings.teacher_url else None
    return [name for name in (teacher, settings.reward_model) if name]


def check_ranks(settings: Settings) -> None:
    """For a run that trains, once no plan will choose its ranks."""
    for name, size in settings.splits().items():
        if not settings.ranks:
            raise ConfigError(f"{name} splits the model among ranks, so it needs ranks: {size}, or a multiple of that")


def demand_of(settings: Settings, engines: EngineDemand, *, trains: bool) -> Demand:
    if trains:
        check_ranks(settings)
    return Demand(
        device=settings.device,
        engines=engines,
        ranks=(settings.ranks or 0) if trains else 0,
        trains_in_driver=trains and not settings.ranks,
        frozen_models=len(frozen_models(settings, trains=trains)),
    )
