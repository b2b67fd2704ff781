"""Messages to token ids and back, on whatever chat template a model ships."""

from agentrl.chat.format import ChatFormat
from agentrl.chat.plain import plain_messages

__all__ = ["ChatFormat", "plain_messages"]
