"""Requests of OpenAI's Responses API."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from agentrl.server.apis.base import ANY_OBJECT, Json, OpenAIRequest, Shape, new_id
from agentrl.server.apis.responses_items import (
    Item,
    MessageItem,
    ReferenceItem,
    ResponsesTool,
    ToolsItem,
    client_tools,
    messages_of,
)
from agentrl.server.apis.tools import hosted_kinds
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError
from agentrl.server.memory import Remembered, response_of
from agentrl.server.toolset import Toolset, plain_name

LOGPROBS = "message.output_text.logprobs"
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


class NamedChoice(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedNames(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class PlainFormat(BaseModel):
    type: Literal["text", "json_object"]


class SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class TextOptions(Shape):
    HINTS = ("verbosity",)
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None

    @property
    def answer_schema(self) -> Json | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.schema_
        return ANY_OBJECT if self.format and self.format.type == "json_object" else None


class ResponsesRequest(OpenAIRequest):
    # A prompt that outgrows the context gets an error, so no client can believe that it was truncated or compacted.
    HINTS = (
        *OpenAIRequest.HINTS,
        *("stream_options", "truncation", "context_management", "max_tool_calls"),
        *("access_programs", "storage_routing", "image", "personality"),
    )
    NEUTRAL = {"background": [False], "frequency_penalty": [0], "presence_penalty": [0]}  # noqa: RUF012 (a ClassVar)
    input: str | list[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedNames | None = None
    text: TextOptions | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] | None = Field(None, description="Only logprobs can be added. The rest is about hosted tools.")

    def call(self, conversation: Conversation) -> Call:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        earlier = self._earlier(conversation)
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        items = [_referred(item, conversation) if isinstance(item, ReferenceItem) else item for item in items]
        declared = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        lasting = [*earlier.tools, *client_tools(declared)]
        toolset = Toolset([*client_tools(self.tools or []), *lasting])
        choice: Any = self.tool_choice or "auto"
        if isinstance(choice, AllowedNames):
            toolset = toolset.only(plain_name(tool.name, tool.namespace) for tool in choice.tools)
            choice = choice.mode
        schema = self.text.answer_schema if self.text else None
        return Call(
            id=new_id("resp_"),
            messages=[*system, *earlier.messages, *messages_of(items)],
            toolset=toolset,
            lasting_tools=lasting,
            hosted_tools=hosted_kinds([*(self.tools or ()), *declared]),
            tool_choice=choice if isinstance(choice, str) else {"name": plain_name(choice.name, choice.namespace)},
            sampling=self.sampling(self.max_output_tokens, schema, self.parallel_tool_calls),
            thinking=self.reasoning.is_on if self.reasoning else None,
            top_logprobs=self.top_logprobs or 0,
        )

    def _earlier(self, conversation: Conversation) -> Remembered:
        name = self.previous_response_id
        if not name:
            return Remembered()
        if name not in conversation.memory:
            message = f"there is no response {name!r:.80} under this base URL; send the whole history"
            raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")
        return conversation.memory[name]


def _referred(reference: ReferenceItem, conversation: Conversation) -> Item:
    response = conversation.memory.get(response_of(reference.id), Remembered())
    for item in response.output:
        if item["id"] == reference.id:
            return _ITEM.validate_python(item)
    message = f"the item_reference {reference.id!r:.80} names no item under this base URL; send the item itself"
    raise ApiError(400, message, param="input")
