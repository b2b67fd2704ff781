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
    reports_experts: bool = False
    """Whether it is a mixture whose servers are asked for each token's experts."""

    @classmethod
    def load(cls, model: str, processor: Any = None, max_tokens: int | None = None) -> Self:
        # Imported here, since the actor beside a server only unpickles these facts, and does without torch.
        from transformers import GenerationConfig

        from agentrl.models.pretrained import context_length, end_ids, load_config, load_processor, tokenizer_of
        from agentrl.models.vision import placeholder_ids

        config = load_config(model)
        processor = processor or load_processor(model)
        tokenizer = tokenizer_of(processor)
        try:
            generation = GenerationConfig.from_pretrained(model)
        except OSError:  # the checkpoint has no such file
            generation = GenerationConfig.from_model_config(config)
        vocabulary = config.get_text_config().vocab_size
        image_token = getattr(processor, "image_token", None)
        size = min(vocabulary, len(tokenizer))
        ids = [*range(0, size, size // PROBED_TOKENS + 1), size - 1]
        return cls(
            name=model,
            vocabulary=vocabulary,
            context=max_tokens or context_length(config),
            end_ids=end_ids(generation),
            banned_ids=tuple(placeholder_ids(config)),
            image_id=tokenizer.convert_tokens_to_ids(str(image_token)) if image_token else None,
            spelling=(ids, tokenizer.decode(ids)),
        )

    def is_served_as(self, card: Mapping[str, Any]) -> bool:
        """Whether a server's model card is this model. A copy elsewhere is known by the last part of its name."""
        return Path(self.name).name in {Path(str(card.get(key))).name for key in ("id", "root")}
