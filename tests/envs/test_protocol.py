"""Envs written with nothing from agentrl: plain tuples, text or messages, sync or async."""

import pytest

from agentrl import AgentLoop
from agentrl.errors import ConfigError
from tests.envs.kit import contents, play

HELLO = {"role": "user", "content": "Hello."}


def env_class(first, last=None, asynchronous=False, **members):
    def returning(value):
        async def later(self, given):
            return value

        return later if asynchronous else lambda self, given: value

    return type("Plain", (), {"reset": returning(first), "step": returning((last, 1, True)), **members})


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(("first", "last"), [("Hello.", ""), (HELLO, None), ([HELLO], []), ((HELLO,), "Bye.")])
async def test_each_plain_form_plays_the_same_episode(first, last, asynchronous):
    reward, trajectory = await play(AgentLoop(env=env_class(first, last, asynchronous)), "Hi.")
    assert (reward, contents(trajectory)[:2], trajectory.final_answer) == (1, ["Hello.", "Hi."], "Hi.")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (env_class(("Hello.", {"secret": 7})), "observation, info"),
        (env_class([HELLO, {"role": "user", "text": "More."}]), "needs a `role` and `content`"),
        (env_class("Hello.", tools=lambda self: []), "list of functions"),
    ],
)
async def test_a_near_miss_is_refused_and_not_shown_to_the_model(env, message):
    with pytest.raises(ConfigError, match=message):
        await play(AgentLoop(env=env), "Hi.")
