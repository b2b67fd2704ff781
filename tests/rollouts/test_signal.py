"""The likely cause that is named when no group's rewards differ."""

from agentrl.rollouts.group import Group
from agentrl.rollouts.signal import likely_cause


def test_a_model_that_rambles_past_its_tools_is_first_told_to_call_them():
    rambles = {"stop_reason": "max_new_tokens", "counters": {}, "offered_tools": True, "reward": 0.0}
    first, second = likely_cause([Group(episodes={"g/0": rambles, "g/1": rambles})], pass_reward=1.0).split("Also")
    assert "no tool calls" in first and "max_new_tokens" in second
