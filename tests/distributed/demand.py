from agentrl.engines.provider import provider_named
from agentrl.planning.demand import demand_of
from agentrl.settings import Settings


def demand(train=True, **flat):
    """What a run with these settings has to place."""
    settings = Settings(**flat)
    return demand_of(settings, provider_named(settings.engine_without_plan).demand(settings), trains=train)
