"""Saving a tokenizer or processor so that, without agentrl, it writes and reads what the model was trained on."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl.chat import trials
from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.jinja_prelude import with_prelude
from agentrl.chat.reply_format import UNKNOWN_FORMAT


def save_chat_files(processor: Any, chat_format: ChatFormat, folder: Path) -> None:
    """Write them into the folder of an exported model."""
    tokenizer = copy.copy(chat_format.tokenizer)
    tokenizer.chat_template = standalone_template(chat_format)
    tokenizer.response_template = _response_template(chat_format) or tokenizer.response_template
    saved = tokenizer
    if processor is not chat_format.tokenizer:
        saved = copy.copy(processor)
        saved.tokenizer = tokenizer
        saved.chat_template = tokenizer.chat_template
    saved.save_pretrained(folder)
    _add_end_ids(folder / "generation_config.json", chat_format.stop_ids)


def standalone_template(chat_format: ChatFormat) -> str | dict[str, str]:
    """The chat template, with all that training did around it. Several come by name, as in transformers."""
    template = chat_format.template
    opening = _start_token(chat_format) + _defaults(template.kwargs)
    sources = {name: with_prelude(opening + source, template.capabilities) for name, source in template.sources.items()}
    return sources["default"] if len(sources) == 1 or template.capabilities.calls == "text" else sources


def _response_template(chat_format: ChatFormat) -> dict[str, Any] | None:
    if chat_format.tool_format == UNKNOWN_FORMAT:
        return None
    prompt = chat_format.template.render([trials.user()], [])
    anchor = prompt.rpartition(trials.QUESTION)[2]
    for mark in filter(None, (chat_format.reply_syntax.thought_open, chat_format.reply_syntax.thought_close)):
        anchor = anchor.partition(mark)[0]  # The parser must see a thought that the prompt opens.
    fields = chat_format.response_fields()
    stops = [chat_format.codec.decode([stop]) for stop in sorted(chat_format.stop_ids)]
    fields = fields | {"content": {"close": stops, "repeats": True, "join": ""} | fields["content"]}
    return {"defaults": {"role": "assistant"}, "start_anchor": anchor.strip() or "\n\n", "fields": fields}


def _start_token(chat_format: ChatFormat) -> str:
    """Jinja for the start token, where training added one that the template does not write."""
    tokenizer = chat_format.tokenizer
    if chat_format.encode([trials.user()], []).ids[0] != tokenizer.bos_token_id:
        return ""
    is_written = chat_format.template.render([trials.user()], []).startswith(tokenizer.bos_token)
    return "" if is_written else "{{ bos_token }}"


def _defaults(variables: Mapping[str, Any]) -> str:
    """Jinja that gives these variables their values, unless the caller passes others."""
    literals = {name: repr(json.loads(json.dumps(value, default=str))) for name, value in variables.items()}
    lines = (f"{{% set {name} = {name} if {name} is defined else {value} %}}\n" for name, value in literals.items())
    return "".join(lines)


def _add_end_ids(file: Path, stop_ids: frozenset[int]) -> None:
    """Make `generate` stop where a reply stopped in training. A base model's own config knows no end of turn."""
    if not file.is_file():  # a user's backend may export anything
        return
    config = json.loads(file.read_text())
    given = config.get("eos_token_id")
    known = [given] if isinstance(given, int) else given or []
    if missing := sorted(stop_ids - set(known)):
        file.write_text(json.dumps(config | {"eos_token_id": known + missing}, indent=2))
