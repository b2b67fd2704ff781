"""The grammar that a session sends with a request."""

import asyncio
import logging
import threading
from functools import cache
from typing import Any

from cachetools import LRUCache, cached

from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.grammar.reply import (
    Demands,
    call_opening_grammar,
    has_call_grammar,
    reply_grammar,
    thought_tag_at_end,
)
from agentrl.chat.grammar.schemas import reason
from agentrl.engines.grammar import CACHED_GRAMMARS, Grammar, vocabulary_of
from agentrl.errors import ConfigError
from agentrl.messages import ToolSchema
from agentrl.sampling import Sampling, SchemaError

logger = logging.getLogger(__name__)

_compiling = threading.Lock()
"""A group's episodes ask at the same moment. The first compiles, and the others find the result in the caches."""


async def grammar_for(
    chat: ChatFormat, sampling: Sampling, tools: list[ToolSchema], tool_choice: str | dict[str, Any], prompt_ending: str
) -> Grammar | None:
    """None if the reply is free. Compiling can take a second, so it is done off the event loop."""
    demands = Demands.of(sampling, tools, tool_choice)
    if demands and demands.functions and not has_call_grammar(chat):
        if sampling.json_schema is not None or not sampling.parallel_tool_calls:
            raise ConfigError(
                f"in this template's format ({chat.tool_format}), a reply with tools cannot be held to one call or to "
                "JSON. Leave out `parallel_tool_calls` and the answer's schema"
            )
        if any(function.get("strict") for function in demands.functions):
            _warn_that_strict_is_ignored(chat.tool_format)
        if not demands.must_call:
            return None
    return await asyncio.to_thread(_compiled, demands, chat, prompt_ending) if demands else None


@cache
def _warn_that_strict_is_ignored(tool_format: str) -> None:
    logger.warning("`strict` is not enforced in this template's format (%s): arguments come as written", tool_format)


def _compiled(demands: Demands, chat: ChatFormat, prompt_ending: str) -> Grammar:
    with _compiling:
        return _grammar(demands, chat, thought_tag_at_end(chat, prompt_ending))


@cached(LRUCache(CACHED_GRAMMARS), key=lambda demands, *rest: (repr(demands), *rest))
def _grammar(demands: Demands, chat: ChatFormat, prompt_ending: str) -> Grammar:
    """An agent sends the same tools with each call, and writing their grammar takes a millisecond for each."""
    vocabulary = vocabulary_of(chat.tokenizer)
    if demands.functions and not has_call_grammar(chat):
        lark = call_opening_grammar(demands, chat, vocabulary.special)
    else:
        lark = reply_grammar(demands, chat, prompt_ending, vocabulary.special)
    grammar = Grammar(lark=lark, vocabulary=vocabulary)
    if problem := grammar.problem():
        raise SchemaError(f"{demands.subject} cannot be enforced: {reason(problem)}")
    return grammar
