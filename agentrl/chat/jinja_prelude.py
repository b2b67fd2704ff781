"""What `Capabilities` does to a conversation, as Jinja that goes before a model's own template.

With it, plain transformers writes the prompts that the model was trained on.
"""

import re
from dataclasses import asdict
from importlib.resources import files

from agentrl.chat.capabilities import Capabilities

_BEGIN = "{# agentrl: the conversation is reshaped as it was in training. #}\n"
_END = "{# agentrl: the model's own template follows. #}\n"
_ESSENTIAL = ("text_content", "system_role", "repeated_roles", "lists_tools", "parallel_calls", "result_images")


def with_prelude(source: str, can: Capabilities) -> str:
    """A template that takes ordinary conversations as they are is left alone."""
    flags = asdict(can)
    if can.calls == "dict" and all(flags[name] for name in _ESSENTIAL) and not can.needs_reasoning:
        return source
    settings = ", ".join(f"{name}={value!r}" for name, value in flags.items())
    prelude = (files("agentrl.chat") / "jinja_prelude.jinja").read_text()
    return f"{_BEGIN}{{%- set agentrl = namespace({settings}) -%}}\n{prelude}{_END}{source}"


def without_prelude(source: str) -> str:
    """The model's own template again, so that an exported model trains on exactly as it did."""
    return re.sub(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", "", source, count=1, flags=re.DOTALL)
