"""Play episodes with a scripted model on SmolLM2's tokenizer, whose tool calls read `CALL name {...}`."""

import functools

from agentrl.chat import ChatFormat
from agentrl.rollouts.session import Session
from agentrl.testing import ScriptedEngine


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.cache
def chat_format():
    return ChatFormat(tokenizer())


def encode(text):
    return [*tokenizer().encode(text, add_special_tokens=False), tokenizer().eos_token_id]


def scripted(*replies, **options):
    engine = ScriptedEngine([encode(reply) if isinstance(reply, str) else reply for reply in replies])
    return Session(engine, chat_format(), **options)


async def play(agent, *replies, task=None, **options):
    """The agent's reward, and the trajectory."""
    session = scripted(*replies, **options)
    reward = await agent(session, {"prompt": "Go."} if task is None else task)
    return reward, session.trajectory()


def contents(trajectory):
    return [message["content"] for message in trajectory.messages]
