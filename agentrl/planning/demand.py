"""What a run has to place on devices."""

from agentrl.cluster.placement import Demand, EngineDemand
from agentrl.settings import Settings


def frozen_models(settings: Settings, *, trains: bool) -> list[str]:
    """The teacher and the reward model, where the run loads them itself."""
    teacher = settings.teacher if trains and not settings.teacher_url else None
    return [name for name in (teacher, settings.reward_model) if name]


def demand_of(settings: Settings, engines: EngineDemand, *, trains: bool) -> Demand:
    return Demand(
        device=settings.device,
        engines=engines,
        ranks=(settings.ranks or 0) if trains else 0,
        trains_in_driver=trains and not settings.ranks,
        frozen_models=len(frozen_models(settings, trains=trains)),
    )
