"""Test an agent, an env or a reward without a model. `agentrl.testing.backend_contract` tests a backend."""

from agentrl.engines.scripted import ScriptedEngine

__all__ = ["ScriptedEngine"]
