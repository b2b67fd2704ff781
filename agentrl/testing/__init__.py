"""Test an agent, an env or a reward without a model."""

from agentrl.testing.scripted_engine import ScriptedEngine

__all__ = ["ScriptedEngine"]
