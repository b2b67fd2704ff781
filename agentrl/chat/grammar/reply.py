"""The grammar of a whole reply: a free thought, then an answer or calls, then the stop token."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from agentrl.chat import trials
from agentrl.chat.atoms import TAG, atoms
from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.grammar.arguments import KeyedRules
from agentrl.chat.grammar.lark import ANY_TEXT, Lark, quoted, without
from agentrl.chat.grammar.schemas import Schema, enforceable, json_rule
from agentrl.chat.normalise import chosen_tool
from agentrl.chat.syntax import CALL_ID, INDEX, NAME, CallSyntax, KeyedArguments, ObjectArguments
from agentrl.errors import ConfigError
from agentrl.messages import ToolSchema
from agentrl.sampling import Sampling, SchemaError

_ANY_OBJECT = {"type": "object"}
_SPACE = r"/[ \t\r\n]*/"


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a request asks of the form of its reply."""

    json_schema: Schema | None
    functions: list[dict[str, Any]]
    """Those that may be called."""
    must_call: bool
    one_call: bool

    @classmethod
    def of(cls, sampling: Sampling, tools: list[ToolSchema], tool_choice: str | dict[str, Any]) -> Self | None:
        """None if the reply is free."""
        functions = [tool["function"] for tool in tools]
        must_call = tool_choice not in ("auto", "none")
        one_call = bool(functions) and not sampling.parallel_tool_calls
        if must_call and not (tool_choice == "required" and functions):
            name = chosen_tool(tool_choice)
            names = [function["name"] for function in functions]
            if name not in names:
                raise ConfigError(f"tool_choice asks for {name!r:.80}, but the tools are {names}")
            functions = [functions[names.index(name)]]
            one_call = True
        if sampling.json_schema is None and not (must_call or one_call or any(f.get("strict") for f in functions)):
            return None
        return cls(json_schema=sampling.json_schema, functions=functions, must_call=must_call, one_call=one_call)

    @property
    def subject(self) -> str:
        """What to name in an error that no single schema gives."""
        names = [] if self.json_schema is None else ["the answer's schema"]
        names += [f"the schema of the tool {function['name']!r:.80}" for function in self.functions]
        return f"{', '.join(names):.400}"


def has_call_grammar(chat: ChatFormat) -> bool:
    """Whether the syntax of calls is known, and some markup tells a call from an answer."""
    syntax = chat.call_syntax
    if syntax is None:
        return False
    return bool(chat.reply_syntax.answer_open.strip()) or not (syntax.start + syntax.head).lstrip().startswith(NAME)


def thought_tag_at_end(chat: ChatFormat, prompt_ending: str) -> str:
    """The markup of a thought that ends a prompt, if any. `reply_grammar` depends on nothing else in the prompt."""
    tags = (chat.reply_syntax.thought_close.strip(), chat.reply_syntax.thought_open.strip())
    return next((tag for tag in tags if tag and prompt_ending.rstrip().endswith(tag)), "")


def reply_grammar(demands: Demands, chat: ChatFormat, prompt_ending: str, special: Mapping[str, int]) -> str:
    """In Lark syntax. The end of the prompt says whether a thought is open already, or closed."""
    lark = Lark(special)
    reply = chat.reply_syntax
    syntax = chat.call_syntax if demands.functions else None
    calls = _Calls(lark, syntax, demands, reply.answer_close) if syntax else None

    def after(before_answer: str, before_calls: str) -> str:
        """What may follow the prompt, or a thought."""
        close = lark.literal(reply.answer_close)
        options = [calls.after(before_calls)] if calls else []
        if calls and before_answer.strip() and calls.syntax.after_text:  # Some templates write an empty answer first.
            options.append(calls.after(before_answer + calls.syntax.after_text))
        if demands.must_call:
            return lark.rule(*options)
        if demands.json_schema is not None:
            schema = enforceable(demands.json_schema, "the answer's schema")
            options.append(f"{lark.opening(before_answer)} {lark.rule(json_rule(schema, schema))} {close}")
        elif calls:
            opening = lark.opening(before_answer) if before_answer.strip() else ""
            options += [f"{opening} {each}" for each in calls.in_text(is_opened=bool(opening))]
        return lark.rule(*options)

    ending = prompt_ending.rstrip()
    ways = [after(reply.answer_open, "")]
    if reply.thought_close and not ending.endswith(reply.thought_close.strip()):
        rest = after(reply.after_thought, calls.syntax.after_thought if calls else "")
        thought = f"{lark.text_until(reply.thought_close)} {rest}"
        if ending.endswith(reply.thought_open.strip()):
            ways = [thought]
        else:
            ways.append(f"{lark.opening(reply.thought_open.rstrip())} {thought}")
    return lark.text(f'{lark.rule(*ways)} "\\n"? {_stop_token(chat)}')


def call_opening_grammar(demands: Demands, chat: ChatFormat, special: Mapping[str, int]) -> str:
    """Hold a reply to the start of a call, through the tool's name. That takes no knowledge of the call's syntax."""
    lark = Lark(special)
    example = chat.encode_reply([trials.user()], trials.exchange(trials.ARGUMENT)[0], trials.TOOLS)
    before, found, after = chat.codec.decode(example).partition(trials.TOOL_NAME)
    if not found:
        raise ConfigError(f"tool_choice cannot force a call in this template's format ({chat.tool_format})")
    names = lark.rule(*(lark.word(function["name"]) for function in demands.functions))
    opening = f"{lark.literal(before)} {names} {lark.literal(''.join(atoms(after)[:1]))}"
    return lark.text(f"{opening} {lark.anything_but(chat.stop_ids)} {_stop_token(chat)}")


def _stop_token(chat: ChatFormat) -> str:
    return f"<[{','.join(map(str, sorted(chat.stop_ids)))}]>"


def _with_any_spaces(text: str) -> str:
    return " ".join(f"{_SPACE} {quoted(character)}" for character in "".join(text.split()))


class _Calls:
    """The rules for a reply's calls. They all begin with the same markup, which is how free text gives way to them."""

    def __init__(self, lark: Lark, syntax: CallSyntax, demands: Demands, answer_close: str) -> None:
        self.syntax = syntax
        self._lark = lark
        self._demands = demands
        self._answer_close = answer_close
        around = syntax.arguments if isinstance(syntax.arguments, ObjectArguments) else ObjectArguments()
        head = syntax.head + around.before
        self._tail = around.after + syntax.tail
        self._lead = re.split(f"[{NAME}{INDEX}{CALL_ID}]", head)[0]
        self._head = head.removeprefix(self._lead)
        self._opening = syntax.start + self._lead

        call = lark.rule(*map(self._call, demands.functions))
        is_single = demands.one_call or syntax.between is None
        more = "" if is_single else f"({lark.literal(f'{syntax.between}{self._lead}')} {call})*"
        close = lark.rule("", lark.literal(answer_close))  # Calls that are plain text lie within an answer.
        self._rest = lark.rule(f"{call} {more} {lark.literal(syntax.end)} {close}")

    def after(self, markup: str) -> str:
        """Calls with no text before them."""
        return f"{self._lark.opening(markup + self._opening)} {self._rest}"

    def in_text(self, *, is_opened: bool) -> list[str]:
        """A free answer, with or without calls after it. `is_opened` if markup has said that an answer comes."""
        lark = self._lark
        tag = lark.first_tag(self._opening)
        after_text = self.syntax.after_text
        openings = [] if is_opened and after_text is None else [(after_text or "") + self._opening]
        if not is_opened:
            openings.append(self._opening)
        # The reader also takes a call that lacks its outer tag, so free text must not hold the inner one either.
        inner = [each.partition(NAME)[0] for each in TAG.findall(self.syntax.head) if each.find(NAME) > 1]
        text = without([tag, *inner])
        before_calls = text
        if re.match(r"\{|\[(?![A-Z_]+\])", tag):  # Bare JSON or Python is a call only where the reply starts with it.
            starts = " | ".join(map(_with_any_spaces, (tag, tag.replace("{", '{"type": "function",', 1))))
            text = f"({ANY_TEXT} & ~(({starts}) {ANY_TEXT}))"
            before_calls = _SPACE
        plain_close, close = lark.split_plain(self._answer_close)
        answer = f"{lark.terminal(f'{text} {quoted(plain_close)}')} {lark.literal(close)}"
        return [answer, *(f"{lark.text_until(opening, before_calls)} {self._rest}" for opening in openings)]

    def _call(self, function: dict[str, Any]) -> str:
        """A strict tool's schema is enforced. So is that of a tool which has to be called, if it can be."""
        name = f"the schema of the tool {function['name']!r:.80}"
        schema = function.get("parameters") or {"properties": {}}
        if function.get("strict") or self._demands.must_call:
            try:
                return self._call_with(function["name"], self._arguments(enforceable(schema, name), name))
            except SchemaError:
                if function.get("strict"):
                    raise
        return self._call_with(function["name"], self._any_arguments(schema))

    def _arguments(self, schema: Schema, name: str) -> str:
        if "object" not in schema.get("type", "object"):
            raise SchemaError(f"{name} cannot be enforced at #: a tool's parameters must be an object")
        if not isinstance(self.syntax.arguments, KeyedArguments):
            schema = schema | _ANY_OBJECT
            return self._lark.rule(json_rule(schema, schema))
        try:
            return KeyedRules(self._lark, self.syntax.arguments, self.syntax.notation, schema).arguments()
        except SchemaError as error:
            raise SchemaError(f"{name} cannot be enforced at {error}") from error

    def _any_arguments(self, schema: Schema) -> str:
        if not isinstance(self.syntax.arguments, KeyedArguments):
            return self._lark.rule(json_rule(_ANY_OBJECT, _ANY_OBJECT))
        return KeyedRules(self._lark, self.syntax.arguments, self.syntax.notation, schema).any_arguments()

    def _call_with(self, tool: str, arguments: str) -> str:
        lark = self._lark
        word = lark.word(tool)
        return f"{lark.filled(self._head, NAME, word)} {arguments} {lark.filled(self._tail, NAME, word)}"
