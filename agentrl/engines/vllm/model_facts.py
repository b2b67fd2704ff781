"""What a client must know of the model that a server holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

PROBED_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    name: str
    vocabulary: int
    context: int | None
    """The longest sequence that a run asks for."""
    end_ids: frozenset[int]
    banned_ids: tuple[int, ...]
    image_id: int | None
    """What stands for an image before the processor expands it."""
    spelling: tuple[list[int], str]
    """Ids from all over the vocabulary, and their text."""

    @classmethod
    def load(cls, model: str, processor: Any = None, max_tokens: int | None = None) -> Self:
        from transformers import GenerationConfig

        from agentrl.models.pretrained import context_length, load_config, load_processor
        from agentrl.models.vision import placeholder_ids

        config, processor = load_config(model), processor or load_processor(model)
        tokenizer: Any = getattr(processor, "tokenizer", processor)
        try:
            ends = GenerationConfig.from_pretrained(model).eos_token_id
        except OSError:  # the checkpoint has no such file
            ends = GenerationConfig.from_model_config(config).eos_token_id
        vocabulary, image_token = config.get_text_config().vocab_size, getattr(processor, "image_token", None)
        size = min(vocabulary, len(tokenizer))
        ids = [*range(0, size, size // PROBED_TOKENS + 1), size - 1]
        return cls(
            name=model,
            vocabulary=vocabulary,
            context=max_tokens or context_length(config),
            end_ids=frozenset([ends] if isinstance(ends, int) else ends or ()),
            banned_ids=tuple(placeholder_ids(config)),
            image_id=tokenizer.convert_tokens_to_ids(str(image_token)) if image_token else None,
            spelling=(ids, tokenizer.decode(ids)),
        )

    def is_served_as(self, card: Mapping[str, Any]) -> bool:
        """A copy in another folder, or on another machine, goes by the last part of its name."""
        return Path(self.name).name in {Path(str(card.get(key))).name for key in ("id", "root")}
