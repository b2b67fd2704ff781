"""A stand-in for a processor that cannot be loaded here, so that its model still trains on text."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import transformers

from agentrl.errors import ConfigError, install_advice
from agentrl.private_apis.transformers import cached_file

FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class TextOnlyProcessor:
    """Has a tokenizer and a chat template, as a processor does. Giving it an image says what is missing."""

    def __init__(self, model: str, config: Any, tokenizer: Any, error: Exception) -> None:
        self.tokenizer = tokenizer
        settings, _ = transformers.ProcessorMixin.get_processor_dict(model)
        self.chat_template = settings.get("chat_template") or tokenizer.chat_template
        image_id = getattr(config, "image_token_id", None)
        self.image_token = (image_id is not None and tokenizer.convert_ids_to_tokens(image_id)) or "<image>"
        self._files: dict[str, bytes] = {}
        for name in FILES:
            with suppress(OSError):
                self._files[name] = Path(str(cached_file(model, name))).read_bytes()
        cause = " ".join(str(error).split())
        if "torchvision" in f"{cause} {error.__cause__}".lower():
            cause = f"its processor needs torchvision. To add agentrl's extra [vision], {install_advice('vision')}"
        self.refusal = f"{model!r} takes only text here: {cause}"

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(self.refusal)

    def save_pretrained(self, folder: Path) -> None:
        """The processor's own files are passed on, so that the exported model takes images where it is deployed."""
        self.tokenizer.save_pretrained(folder)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
