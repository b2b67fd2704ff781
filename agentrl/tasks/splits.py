"""Which split of a data set, folder or workbook is trained on, and which is held out."""

import re
from dataclasses import dataclass
from pathlib import Path

from agentrl.errors import ConfigError

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "heldout", "holdout"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS.items() for word in words}


def split_of(name: str) -> str | None:
    """The split that the first telling word of a name stands for: `val-003.jsonl` is validation."""
    words = re.findall("[a-z]+", re.sub("(held|hold)[-_ ]out", r"\1out", name.lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


def files_by_split(folder: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """A file that names no split is for training. If none names one, the folder has no splits."""
    named = {path: split_of(str(path.relative_to(folder))) for path in paths}
    splits: dict[str, list[Path]] = {}
    if any(named.values()):
        for path, split in named.items():
            splits.setdefault(split or "train", []).append(path)
    return splits


@dataclass(frozen=True, kw_only=True)
class Use:
    """What a source is opened for."""

    held_out: bool = False
    also_trained: bool = False
    """The recipe names the same source for training."""

    def choose(self, splits: list[str], wanted: str | None, label: str) -> str:
        """The split that the user named, or the one that suits this use."""
        if wanted in splits:
            return str(wanted)
        for kind in [_SPLIT_OF_WORD.get(wanted)] if wanted else self._kinds():
            fitting = [kind] if kind in splits else [name for name in splits if kind and split_of(name) == kind]
            if len(fitting) == 1:
                return str(fitting[0])
        advice = "name one, as NAME::SPLIT or with Source(..., split=)"
        if self.held_out and not wanted:
            raise ConfigError(
                f"{label} has no single validation or test split to hold out, only {splits}. "
                f"Give other rows as the held-out ones, or {advice}"
            )
        raise ConfigError(f"{label} has the splits {splits}, and not {wanted or 'train'!r}: {advice}")

    def _kinds(self) -> list[str]:
        if not self.held_out:
            return ["train"]
        # Many benchmarks call their only split `train`.
        return ["validation", "test"] if self.also_trained else ["validation", "test", "train"]
