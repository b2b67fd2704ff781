"""How one model spells a reply, as literal text. The `*_discovery.py` modules find it from the chat template.

A literal may have holes, each marked by one of the private-use characters below.
"""

from dataclasses import dataclass
from typing import Literal

NAME = "\ue000"
"""The tool's name."""
CALL_ID = "\ue001"
"""An id of the model's choice."""
INDEX = "\ue002"
"""The call's number within the reply."""
KEY = "\ue003"
"""An argument's name."""


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a value is written where its spelling shows its type. The default is strict JSON."""

    python: bool = False
    """Whether Python's quotes, escapes and words may be used too."""
    quote: str = ""
    """A mark on each side of a string that has no escapes, such as Gemma's `<|"|>`. Keys are then bare."""
    saturates: bool = False
    """Whether a number such as 1e999 is read as the largest float, and not refused."""


@dataclass(frozen=True, kw_only=True)
class ObjectArguments:
    """All of a call's arguments as one JSON object."""

    before: str = ""
    """Where the whole call is a JSON object, its text up to the arguments: `{"name": "NAME", "arguments": `."""
    after: str = ""
    as_string: bool = False
    """Whether the object is encoded once more, as a JSON string."""


@dataclass(frozen=True, kw_only=True)
class ArgumentForm:
    """One way to write an argument: `before`, which has the KEY, then the value, then `after`."""

    before: str
    after: str
    value: Literal["text", "string", "literal"]
    """`text` is bare, and only the tool's schema gives its type. `string` is bare, and this form marks it as a string.
    `literal` is in the call's notation."""
    types: tuple[str, ...] = ()
    """The JSON types that the template writes in this form. With none, only models use it."""


@dataclass(frozen=True, kw_only=True)
class KeyedArguments:
    """A call's arguments one by one."""

    forms: tuple[ArgumentForm, ...]
    between: str = ""
    item_key: str = ""
    """If set, a list or object is written as arguments within the argument, and each item of a list has this key."""
    entities: bool = False
    """Whether bare text is escaped as in HTML."""


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are `start`, then `head`, arguments and `tail` for each with `between` among them, then `end`."""

    start: str = ""
    head: str
    arguments: ObjectArguments | KeyedArguments = ObjectArguments()
    tail: str = ""
    between: str | None = None
    """None if the template shows only one call in a reply."""
    end: str = ""
    notation: Notation = Notation()
    named_ids: bool = False
    """Whether `functions.NAME:INDEX` in `head` is the call's id, as in Kimi K2."""
    after_text: str | None = None
    """What comes between an answer's text and `start`. None if the template shows no text before calls."""
    after_thought: str = ""
    """What comes between a thought's closer and `start`."""
    without_arguments: str = ""
    """A whole call that has no arguments, where that is not simply `head` and `tail`."""


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """All of a reply but its calls and its stop token. The prompt may already hold `thought_open`."""

    thought_open: str = ""
    thought_close: str = ""
    """Empty if the model does not think."""
    after_thought: str = ""
    """What comes between `thought_close` and an answer's text, in place of `answer_open`."""
    answer_open: str = ""
    answer_close: str = ""
    header: str = ""
    """The end of the prompt, where the model repeats it before each later part of its reply, as gpt-oss does."""
