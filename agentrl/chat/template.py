"""Render a model's chat template, and find out by trial what it accepts."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

from agentrl.chat import trials
from agentrl.chat.capabilities import Capabilities
from agentrl.chat.codec import Codec
from agentrl.chat.normalise import as_shown
from agentrl.chat.trials import ANSWER, ARGUMENT, QUESTION, REASONING, RESULT, TOOLS
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import INSTRUCTING_ROLES, Message, ToolSchema


@dataclass(frozen=True, kw_only=True)
class Template:
    codec: Codec
    sources: dict[str, str]
    """Jinja source under `default`, and under `tool_use` where the model has a second template for tools."""
    kwargs: dict[str, Any]
    capabilities: Capabilities = field(default_factory=Capabilities)

    def probe(self, placeholder: str | None) -> None:
        """Set `capabilities` by trial. Each trial is rendered with what the earlier ones have found."""
        can = self.capabilities
        user = trials.user()
        self._find_a_form_that_renders()
        can.system_role = self.shows([{"role": "system", "content": ANSWER}, user], ANSWER, QUESTION)
        # A template that never names this role would print it all the same, to a model that does not know it.
        knows_developer = "developer" in "".join(self.sources.values())
        can.developer_role = knows_developer and self.shows([{"role": "developer", "content": ANSWER}, user], ANSWER)
        can.repeated_roles = self.shows([user, trials.user(ANSWER)], QUESTION, ANSWER)
        can.needs_reasoning = not self.shows([user, trials.answer(), user], ANSWER)
        can.late_system = all(self._shows_late(role) for role in INSTRUCTING_ROLES)

        exchange = [user, *trials.exchange(ARGUMENT)]
        if not self.shows(exchange, ARGUMENT, RESULT, tools=TOOLS):
            can.calls = "json"
        if not self.shows(exchange, ARGUMENT, RESULT, tools=TOOLS):
            can.calls = "text"
            can.lists_tools = False
            return
        can.lists_tools = self.shows([user], trials.TOOL_NAME, tools=TOOLS)
        can.named_ids = self._names_by_id()
        long_ids = [user, *trials.exchange(ARGUMENT, id_prefix="call_with_a_long_id")]
        can.any_call_id = self.shows(long_ids, RESULT, tools=TOOLS)
        can.parallel_calls = self.shows([user, *trials.exchange(ARGUMENT, ANSWER)], ARGUMENT, ANSWER, tools=TOOLS)
        can.lone_results = self.shows([user, trials.answer(), {"role": "tool", "content": RESULT}], RESULT, tools=TOOLS)
        with_image = [*exchange[:-1], {**exchange[-1], "content": [{"type": "image_url"}]}]
        can.result_images = not placeholder or self.shows(with_image, placeholder, tools=TOOLS)

    def _find_a_form_that_renders(self) -> None:
        """Set `needs_tools` and `text_content` so that the template shows a lone question, or else raise."""
        can = self.capabilities
        for needs_tools, text_content in product((False, True), (True, False)):
            can.needs_tools = needs_tools
            can.text_content = text_content
            if self.shows([trials.user()], QUESTION):
                return
        can.needs_tools = False  # The error to report is that of the usual form.
        can.text_content = True
        try:
            self.render([trials.user()], [])
        except TaskError as error:
            advice = "Pass another as `chat_template`, or its variables as `template_kwargs`"
            raise ConfigError(f"{error}. {advice}") from None
        raise ConfigError("the chat template leaves out the user's message")

    def _shows_late(self, role: str) -> bool:
        """Whether it shows two instructions at the start, and one in its place in the middle."""
        first, second, late = ({"role": role, "content": word} for word in (ARGUMENT, REASONING, RESULT))
        text = self.attempt([first, second, trials.user(), trials.answer(), late, trials.user()], [])
        return ARGUMENT in text and REASONING in text and RESULT in text.partition(ANSWER)[2]

    def _names_by_id(self) -> bool:
        reply = {**trials.answer(), "tool_calls": [trials.call({}, name=ARGUMENT, call_id=RESULT)]}
        text = self.attempt([trials.user(), reply], TOOLS, for_reply=False)
        return RESULT in text and ARGUMENT not in text

    def render(self, messages: list[Message], tools: list[ToolSchema], *, for_reply: bool = True) -> str:
        """The text of plain messages, escaped for `Codec.encode`; `for_reply` adds the opening of the model's turn."""
        return self.render_shaped(self.capabilities.reshape(messages, tools), tools, for_reply=for_reply)

    def render_shaped(self, shaped: list[Message], tools: list[ToolSchema], *, for_reply: bool = True) -> str:
        listed = self.codec.escape(as_shown(tools)) if tools and self.capabilities.calls != "text" else None
        try:
            return self.codec.tokenizer.apply_chat_template(
                [self._escaped(self.capabilities.template_input(message)) for message in shaped],
                tools=listed or ([] if self.capabilities.needs_tools else None),
                chat_template=(listed and self.sources.get("tool_use")) or self.sources["default"],
                add_generation_prompt=for_reply,
                tokenize=False,
                **self.kwargs,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TaskError(f"the chat template cannot render this conversation: {error}") from error

    def attempt(self, messages: list[Message], tools: list[ToolSchema], *, for_reply: bool = True) -> str:
        """Like `render`, but empty where the template refuses."""
        try:
            return self.render(messages, tools, for_reply=for_reply)
        except TaskError:
            return ""

    def shows(self, messages: list[Message], *texts: str, tools: list[ToolSchema] | None = None) -> bool:
        rendered = self.attempt(messages, tools or [])
        return all(text in rendered for text in texts)

    def _escaped(self, message: Message) -> Message:
        escaped = self.codec.escape(message)
        if message["role"] == "assistant" and isinstance(message["content"], str):
            # Templates look for the model's own markup, such as </think>, in what it said.
            escaped["content"] = self.codec.escape(message["content"], only_special=True)
        return escaped
