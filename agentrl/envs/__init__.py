"""Environments: the protocol, and adapters for other libraries."""

from agentrl.envs.protocol import Env, Step

__all__ = ["Env", "Step"]
