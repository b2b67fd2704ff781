import pytest

from agentrl.trajectory import StopReason, Trajectory, Turn


@pytest.fixture
def episode():
    def make(answer="42", reward=None):
        messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}]
        turns = [] if answer is None else [Turn(segment=0, start=0, end=1)]
        return Trajectory(messages=messages, segments=[], turns=turns, stop_reason=StopReason.DONE, reward=reward)

    return make
