"""Environments: the protocol, and adapters for other libraries."""

from agentrl.envs.gymnasium import GymnasiumEnv
from agentrl.envs.harbor import HarborEnv
from agentrl.envs.openenv import OpenEnv
from agentrl.envs.protocol import Env, InvalidAction, Step
from agentrl.envs.reasoning_gym import ReasoningGymEnv

__all__ = ["Env", "GymnasiumEnv", "HarborEnv", "InvalidAction", "OpenEnv", "ReasoningGymEnv", "Step"]
