"""Train tool-using language-model agents with reinforcement learning.

Names load on first use, so that the command line, and processes that need one small part, start at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # editors and type checkers cannot follow `__getattr__`
    from agentrl.chat import ChatFormat as ChatFormat
    from agentrl.commands.rollout import aevaluate as aevaluate
    from agentrl.commands.rollout import arollout as arollout
    from agentrl.commands.rollout import evaluate as evaluate
    from agentrl.commands.rollout import rollout as rollout
    from agentrl.commands.serve import aserve as aserve
    from agentrl.commands.serve import serve as serve
    from agentrl.commands.serve import serve_in_background as serve_in_background
    from agentrl.commands.serve import serving as serving
    from agentrl.commands.train import atrain as atrain
    from agentrl.commands.train import train as train
    from agentrl.engines.embedded.engine import EmbeddedEngine as EmbeddedEngine
    from agentrl.envs import Env as Env
    from agentrl.envs import Step as Step
    from agentrl.errors import AgentRLError as AgentRLError
    from agentrl.errors import ConfigError as ConfigError
    from agentrl.errors import OutageError as OutageError
    from agentrl.errors import TaskError as TaskError
    from agentrl.messages import Message as Message
    from agentrl.messages import Task as Task
    from agentrl.recipe import Recipe as Recipe
    from agentrl.rewards import Reward as Reward
    from agentrl.rollouts.agent_loop import AgentLoop as AgentLoop
    from agentrl.rollouts.session import Session as Session
    from agentrl.rollouts.worker import AgentLoopWorker as AgentLoopWorker
    from agentrl.runs.result import Run as Run
    from agentrl.runs.result import dataframe as dataframe
    from agentrl.sampling import Sampling as Sampling
    from agentrl.tasks import Source as Source
    from agentrl.tools import ToolContext as ToolContext
    from agentrl.tools import tool as tool
    from agentrl.trajectory import Segment as Segment
    from agentrl.trajectory import StopReason as StopReason
    from agentrl.trajectory import Trajectory as Trajectory

_HOMES = {
    "chat": ["ChatFormat"],
    "engines.embedded.engine": ["EmbeddedEngine"],
    "envs": ["Env", "Step"],
    "errors": ["AgentRLError", "ConfigError", "OutageError", "TaskError"],
    "messages": ["Message", "Task"],
    "recipe": ["Recipe"],
    "rewards": ["Reward"],
    "rollouts.agent_loop": ["AgentLoop"],
    "rollouts.session": ["Session"],
    "rollouts.worker": ["AgentLoopWorker"],
    "commands.rollout": ["aevaluate", "arollout", "evaluate", "rollout"],
    "runs.result": ["Run", "dataframe"],
    "commands.serve": ["aserve", "serve", "serve_in_background", "serving"],
    "commands.train": ["atrain", "train"],
    "sampling": ["Sampling"],
    "tasks": ["Source"],
    "tools": ["ToolContext", "tool"],
    "trajectory": ["Segment", "StopReason", "Trajectory"],
}
_PACKAGES = ("chat", "envs", "rewards", "store", "tasks", "testing", "tools")
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"agentrl.{module}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"agentrl.{name}")
    raise AttributeError(f"module 'agentrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
