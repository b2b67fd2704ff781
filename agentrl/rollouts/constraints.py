"""The grammar that a session sends with a request."""

import asyncio
import threading
from typing import Any

from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.grammar.reply import Demands, reply_grammar
from agentrl.chat.grammar.schemas import reason
from agentrl.engines.grammar import Grammar, vocabulary_of
from agentrl.messages import ToolSchema
from agentrl.sampling import Sampling, SchemaError

_compiling = threading.Lock()
"""A group's episodes ask at the same moment. The first compiles, and the others find the result in the caches."""


async def grammar_for(
    chat: ChatFormat, sampling: Sampling, tools: list[ToolSchema], tool_choice: str | dict[str, Any], prompt_ending: str
) -> Grammar | None:
    """None if the reply is free. Compiling can take a second, so it is done off the event loop."""
    demands = Demands.of(sampling, tools, tool_choice)
    return await asyncio.to_thread(_compiled, demands, chat, prompt_ending) if demands else None


def _compiled(demands: Demands, chat: ChatFormat, prompt_ending: str) -> Grammar:
    with _compiling:
        vocabulary = vocabulary_of(chat.tokenizer)
        grammar = Grammar(lark=reply_grammar(demands, chat, prompt_ending, vocabulary.special), vocabulary=vocabulary)
        if problem := grammar.problem():
            raise SchemaError(f"{demands.subject} cannot be enforced: {reason(problem)}")
    return grammar
