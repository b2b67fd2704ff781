"""Messages to token ids and back, on whatever chat template a model ships."""

from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.normalise import plain_messages

__all__ = ["ChatFormat", "plain_messages"]
