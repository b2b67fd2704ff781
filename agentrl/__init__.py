"""Train tool-using language-model agents with reinforcement learning.

Names load on first use, so that the command line, and processes that need one small part, start at once.
"""

import importlib
from typing import Any

_HOMES = {
    "chat": ["ChatFormat"],
    "engines.embedded": ["EmbeddedEngine"],
    "envs": ["Env", "Step"],
    "errors": ["AgentRLError", "ConfigError", "TaskError"],
    "messages": ["Message", "Task"],
    "recipe": ["Recipe"],
    "rewards": ["Reward"],
    "rollouts.agent_loop": ["AgentLoop"],
    "rollouts.session": ["Session"],
    "rollouts.worker": ["AgentLoopWorker"],
    "runs.passes": ["aevaluate", "arollout", "evaluate", "rollout"],
    "runs.serving": ["aserve", "serve", "serve_in_background", "serving"],
    "runs.training": ["Run", "atrain", "train"],
    "sampling": ["Sampling"],
    "tasks": ["Source"],
    "tools": ["ToolContext", "tool"],
    "trajectory": ["Segment", "StopReason", "Trajectory"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"agentrl.{module}"), name)
    if name == "testing":
        return importlib.import_module("agentrl.testing")
    raise AttributeError(f"module 'agentrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
