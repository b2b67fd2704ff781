"""Render a model's chat template, and find out by trial what it accepts."""

from dataclasses import dataclass, replace
from typing import Any

from agentrl.chat import trials
from agentrl.chat.capabilities import Capabilities
from agentrl.chat.codec import Codec
from agentrl.chat.trials import ANSWER, ARGUMENT, QUESTION, RESULT, TOOLS
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Message, ToolSchema


@dataclass(frozen=True, kw_only=True)
class Template:
    codec: Codec
    sources: dict[str, str]
    """Jinja source under `default`, and under `tool_use` where the model has a second template for tools."""
    kwargs: dict[str, Any]
    capabilities: Capabilities

    @classmethod
    def probe(
        cls, codec: Codec, sources: dict[str, str], kwargs: dict[str, Any], placeholder: str | None
    ) -> "Template":
        template: Template = cls(codec=codec, sources=sources, kwargs=kwargs, capabilities=Capabilities())
        user, system = trials.user(), {"role": "system", "content": ANSWER}

        def unless(shown: bool, **changes: Any) -> "Template":
            return template if shown else replace(template, capabilities=replace(template.capabilities, **changes))

        template = unless(template.shows([user], QUESTION), text_content=False)
        try:
            if QUESTION not in template.render([user], []):
                raise ConfigError("the chat template leaves out the user's message")
        except TaskError as error:
            raise ConfigError(
                f"{error}. Pass another as `chat_template`, or its variables as `template_kwargs`"
            ) from None
        template = unless(template.shows([system, user], ANSWER, QUESTION), system_role=False)
        # Other templates would print it as a role that no model knows.
        knows_developer = "developer" in "".join(sources.values())
        developer = {**system, "role": "developer"}
        template = unless(knows_developer and template.shows([developer, user], ANSWER), developer_role=False)
        template = unless(template.shows([user, trials.user(ANSWER)], QUESTION, ANSWER), repeated_roles=False)

        exchange = [user, *trials.exchange(ARGUMENT)]
        template = unless(template.shows(exchange, ARGUMENT, RESULT, tools=TOOLS), calls="json")
        if not template.shows(exchange, ARGUMENT, RESULT, tools=TOOLS):
            return unless(False, calls="text", lists_tools=False)
        template = unless(template.shows([user], trials.TOOL_NAME, tools=TOOLS), lists_tools=False)
        long_ids = [user, *trials.exchange(ARGUMENT, id_prefix="call_with_a_long_id")]
        template = unless(template.shows(long_ids, RESULT, tools=TOOLS), any_call_id=False)
        parallel = [user, *trials.exchange(ARGUMENT, ANSWER)]
        template = unless(template.shows(parallel, ARGUMENT, ANSWER, tools=TOOLS), parallel_calls=False)
        lone = [user, trials.answer(), {"role": "tool", "content": RESULT}]
        template = unless(template.shows(lone, RESULT, tools=TOOLS), lone_results=False)
        with_image = [*exchange[:-1], {**exchange[-1], "content": [{"type": "image_url"}]}]
        return unless(not placeholder or template.shows(with_image, placeholder, tools=TOOLS), result_images=False)

    def render(self, messages: list[Message], tools: list[ToolSchema], *, for_reply: bool = True) -> str:
        """The text of plain messages, escaped for `Codec.encode`; `for_reply` adds the opening of the model's turn."""
        return self.render_shaped(self.capabilities.reshape(messages, tools), tools, for_reply=for_reply)

    def render_shaped(self, shaped: list[Message], tools: list[ToolSchema], *, for_reply: bool = True) -> str:
        listed = self.codec.escape(tools) if tools and self.capabilities.calls != "text" else None
        try:
            return self.codec.tokenizer.apply_chat_template(
                [self._escaped(self.capabilities.template_input(message)) for message in shaped],
                tools=listed,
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
