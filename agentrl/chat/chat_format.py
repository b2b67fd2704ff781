"""Everything that depends on a model's tokenizer, processor and chat template, behind one object."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from agentrl.chat import probing, trials
from agentrl.chat.codec import SEAM, Codec
from agentrl.chat.continuation import Continuation, Sampled
from agentrl.chat.images import ImageCache
from agentrl.chat.jinja_prelude import without_prelude
from agentrl.chat.normalise import image_urls, plain_messages, tool_schemas
from agentrl.chat.parsing import ReplyParser
from agentrl.chat.reply_format import ReplyFormat
from agentrl.chat.response_fields import response_fields
from agentrl.chat.rewriting import Rewriting
from agentrl.chat.supplied_reply import supplied_text
from agentrl.chat.syntax import CallSyntax, ReplySyntax
from agentrl.chat.template import Template
from agentrl.chat.thinking import thinking_switch
from agentrl.chat.trials import ARGUMENT, TOOLS
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Message, ToolSchema
from agentrl.trajectory import PlacedImage

_PLAIN_TEXT = (
    "{% for message in messages %}{% if not loop.first and message.role != 'assistant' %}{{ '\n\n' }}{% endif %}"
    "{{ message.content }}{% endfor %}"
)


@dataclass(frozen=True, kw_only=True)
class Encoded:
    """A stretch of a prompt. Image positions count from its start."""

    ids: list[int]
    images: list[PlacedImage] = field(default_factory=list)
    ending: str = ""
    """Its last characters, which may open a part of the reply."""


class ChatFormat:
    """Turns messages into ids and replies into messages. One serves any number of sessions.

    The template is probed on first use. `response_format` is a transformers response template, for a model whose
    call format cannot be found from its template.
    """

    def __init__(
        self,
        tokenizer_or_processor: Any,
        *,
        chat_template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        keep_reasoning: bool = False,
        response_format: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer = getattr(tokenizer_or_processor, "tokenizer", tokenizer_or_processor)
        self._processor = tokenizer_or_processor
        """For a model without one, the tokenizer again."""
        self._chat_template = chat_template
        self._template_kwargs = template_kwargs
        self._keep_reasoning = keep_reasoning
        self._response_format = response_format
        takes_images = self._processor is not self.tokenizer and hasattr(self._processor, "image_token")
        self.images = ImageCache(self._processor) if takes_images else None
        self._twin: ChatFormat | None = None
        """This format with thinking switched the other way."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self._maker(self._template_kwargs), (self._processor,)

    def _maker(self, template_kwargs: dict[str, Any] | None) -> "partial[ChatFormat]":
        return partial(
            ChatFormat,
            chat_template=self._chat_template,
            template_kwargs=template_kwargs,
            keep_reasoning=self._keep_reasoning,
            response_format=self._response_format,
        )

    @property
    def tool_format(self) -> str:
        """The name of the format in which this model calls tools."""
        return self._replies.calls.name

    @property
    def call_syntax(self) -> CallSyntax | None:
        """How the model spells calls. None if that is unknown, or known only to a response template."""
        return self._replies.calls.syntax

    @property
    def reply_syntax(self) -> ReplySyntax:
        return self._replies.syntax

    @property
    def can_think(self) -> bool:
        return self._replies.text_parser.reasoning or bool(self._thinking_switch)

    @property
    def can_stop_thinking(self) -> bool:
        return bool(self._thinking_switch) or not self.can_think

    def with_thinking(self, enabled: bool | None) -> "ChatFormat":
        """This format with thinking switched on or off. It is `self` if that changes nothing, or cannot be done."""
        variables = None if enabled is None else self._thinking_switch.get(enabled)
        if not variables:
            return self
        if self._twin is None:
            self._twin = self._maker((self._template_kwargs or {}) | variables)(self._processor)
            self._twin.images = self.images
        return self._twin

    def response_fields(self) -> dict[str, Any]:
        """The `fields` of a transformers response template, with `tool_calls` if its parser can read this format."""
        return response_fields(self._replies)

    def check(self, tools: Iterable[Any] | None = None) -> None:
        """Raise ConfigError if the template is unusable, or there are tools and their calls could not be read."""
        schemas = tool_schemas(tools)
        self.parser(with_calls=bool(schemas))
        try:
            self.template.render([trials.user()], schemas)
        except TaskError as error:
            raise ConfigError(f"with these tools, {error}") from error

    def forks(self) -> list[str]:
        """When the template rewrites history, so that an episode needs a new segment. Empty if it never does."""
        sentences = []
        for event, what in (("a tool result", "calls"), ("a user turn", "answers")):
            for reasoning in (False, True) if self.parser(with_calls=False).reasoning else (False,):
                messages = [{"role": "system", "content": "Be brief."}, trials.user()]
                messages += trials.exchange(ARGUMENT, reasoning=reasoning) * 2
                messages += [trials.answer(reasoning=reasoning), trials.user("And?")] if what == "answers" else []
                if self._continuation.tail(messages, len(messages) - 2, Sampled(), TOOLS) is None:
                    change = "drops earlier reasoning" if reasoning else "rewrites earlier turns"
                    sentences.append(f"After {event}, the template {change}, so a new segment starts.")
                    break
        return sentences

    def prompt_length(self, messages: Iterable[Any], tools: Iterable[Any] | None = None) -> int:
        """How many ids the engine would be given: with schemas, template text and expanded images."""
        return len(self.encode(plain_messages(messages), tool_schemas(tools)).ids)

    def encode(self, messages: list[Message], tools: list[ToolSchema]) -> Encoded:
        """A whole prompt, from plain messages."""
        if not messages:
            raise TaskError("a conversation needs at least one message")
        shaped = self.template.capabilities.reshape(messages, tools)
        urls = image_urls(shaped)
        if urls and self.images is None:
            raise TaskError("the conversation has an image, but this model has no image processor")
        text = self.template.render_shaped(shaped, tools)
        encoded = self._encode(self._start_token + text.removeprefix(self._start_token), urls)
        if not encoded.ids:
            raise TaskError("the prompt is empty")
        return encoded

    def encode_tail(
        self, messages: list[Message], at: int, sampled: Sampled, tools: list[ToolSchema]
    ) -> Encoded | None:
        """The part of a prompt after the sampled reply `messages[at]`, or None if the whole must be encoded afresh."""
        urls = image_urls(self.template.capabilities.reshape(messages[at:], []))
        tail = self._continuation.tail(messages, at, sampled, tools)
        if tail is None or (urls and self.images is None):
            return None
        return self._encode(tail.text, urls, tail.after)

    def encode_rewrite(
        self, messages: list[Message], at: int, tools: list[ToolSchema]
    ) -> tuple[list[int], Encoded] | None:
        """The ids that end the prompt `messages[:at]`, and what replaces them in `messages`. None if unsure."""
        found = self._rewriting.rewrite(messages, at, tools)
        return (self.codec.encode(found.old), self._encode(found.new, [])) if found else None

    def encode_reply(self, history: list[Message], reply: Message, tools: list[ToolSchema]) -> list[int]:
        """The ids that a model would sample to say `reply`, its stop token included."""
        text, before = supplied_text(
            self.template, self._closers, self._replies, [*history, reply], tool_schemas(tools)
        )
        ids = self.codec.encode(text, before)
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self.tokenizer.eos_token_id]

    def decode_reply(self, ids: list[int], *, stopped: bool) -> Sampled:
        """A reply's text, and apart from it the stop token, if it ended on one, or the closer that it spelled out."""
        end = len(ids) - 1 if stopped and ids and ids[-1] in self.possible_end_ids else len(ids)
        text = self.codec.decode(ids[:end])
        for closer in self._closers.stops - self.codec.control_ids.keys():
            if text.endswith(closer):
                return Sampled(text.removesuffix(closer), closer)
        return Sampled(text, self.codec.decode(ids[end:]))

    def parser(self, *, with_calls: bool) -> ReplyParser:
        """The parser for replies. Without tools, nothing that a model writes is taken for a call."""
        return self._replies.call_parser if with_calls else self._replies.text_parser

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        closers = {self.codec.control_ids.get(token) for token in self._closers.stops}
        return frozenset(token for token in (*closers, self.tokenizer.eos_token_id) if token is not None)

    @cached_property
    def possible_end_ids(self) -> frozenset[int]:
        """The engine also stops on the model's own end tokens, which are known here only as special tokens."""
        return self.stop_ids | {token_id for token_id, t in self.tokenizer.added_tokens_decoder.items() if t.special}

    @cached_property
    def codec(self) -> Codec:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ConfigError(f"ChatFormat needs a fast tokenizer or a processor, not {type(self._processor).__name__}")
        return Codec(self.tokenizer, "".join(self._sources.values()))

    @cached_property
    def template(self) -> Template:
        sources = self._sources or {"default": _PLAIN_TEXT}
        template = Template(codec=self.codec, sources=sources, kwargs=self._template_kwargs or {})
        template.probe(self.images.placeholder if self.images else None)
        return template

    @cached_property
    def _start_token(self) -> str:
        """As in transformers: a tokenizer leaves BOS to its template, and a processor adds it if that has none."""
        adds_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        return self.tokenizer.bos_token if adds_bos and (self.images or not self._sources) else ""

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The Jinja of each of the model's templates, by name."""
        shipped = getattr(self._processor, "chat_template", None) or getattr(self.tokenizer, "chat_template", None)
        source: Any = self._chat_template or shipped or {}
        sources = {"default": source} if isinstance(source, str) else source
        return {name: without_prelude(text) for name, text in sources.items()}

    @cached_property
    def _closers(self) -> probing.Closers:
        return probing.Closers.probe(self.template)

    @cached_property
    def _rewriting(self) -> Rewriting:
        return Rewriting(self.template)

    @cached_property
    def _continuation(self) -> Continuation:
        markup = None
        if self._keep_reasoning and self.reply_syntax.thought_close:
            tags = [self.reply_syntax.thought_open, self.reply_syntax.thought_close]
            markup = re.compile("|".join([*map(re.escape, tags), r"\s"]))
        return Continuation(template=self.template, closers=self._closers, kept_reasoning=markup)

    @cached_property
    def _thinking_switch(self) -> dict[bool, dict[str, Any]]:
        return thinking_switch(self.template)

    @cached_property
    def _replies(self) -> ReplyFormat:
        return ReplyFormat(self.template, self._closers, self._response_format, strip=bool(self._sources))

    def _encode(self, text: str, urls: list[str], after: str = "") -> Encoded:
        ending = text[-200:].replace(SEAM, "")
        if not urls or self.images is None:
            return Encoded(ids=self.codec.encode(text, after), ending=ending)
        waiting, *pieces = text.split(self.images.placeholder)
        if len(pieces) != len(urls):
            raise TaskError(f"the chat template shows {len(pieces)} of the conversation's {len(urls)} images")
        ids: list[int] = []
        images = []
        for url, piece in zip(urls, pieces, strict=True):
            expansion = self.images.light(url)
            lead, core, trail = self._split_at_controls(expansion.ids)
            ids += self.codec.encode(waiting + lead, after)
            images.append(PlacedImage(start=len(ids), end=len(ids) + len(core), image=expansion.image))
            ids += core
            waiting = trail + piece
            after = self.codec.decode(core[-1:])
        return Encoded(ids=ids + self.codec.encode(waiting, after), images=images, ending=ending)

    def _split_at_controls(self, ids: Sequence[int]) -> tuple[str, Sequence[int], str]:
        """Split off any text around an image's ids, such as newlines, so that it merges with the text beside it."""
        places = [at for at, token_id in enumerate(ids) if token_id in self.possible_end_ids] or [0, len(ids) - 1]
        start, end = places[0], places[-1] + 1
        return self.codec.decode(ids[:start]), ids[start:end], self.codec.decode(ids[end:])
