"""One stored episode, and its layout as a row."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, Self

import numpy as np

from agentrl.images import FileInputs
from agentrl.messages import Message, Task, text_of
from agentrl.store.cells import Cell, Cells, Tags, bytes_cell, view
from agentrl.store.folding import stretches_of
from agentrl.store.json_codec import Encoder, decode, plain
from agentrl.store.token_fields import from_buffer, to_array
from agentrl.trajectory import (
    PER_TOKEN,
    Image,
    PlacedImage,
    Segment,
    StopReason,
    Stretch,
    Trajectory,
    Turn,
    segments_of,
)

EPISODES, PIXELS, BLOBS = "episodes", "pixels", "blobs"
"""Partitions. The last two hold what a group shares, under the key `group/digest`."""

SEGMENT_FIELDS = (*PER_TOKEN, "layout")
EPISODE_FIELDS = (*SEGMENT_FIELDS, "record")


@dataclass(frozen=True, kw_only=True)
class Episode:
    key: str
    task: Task
    trajectory: Trajectory
    tags: Tags

    def exported(self) -> dict[str, Any]:
        """The row that an export holds, as strict JSON."""
        trajectory = self.trajectory
        row = self._labels() | {
            "task": self.task,
            "messages": trajectory.messages,
            "reward": trajectory.reward,
            "stop_reason": trajectory.stop_reason.value,
            "error": trajectory.error,
            "counters": trajectory.counters,
        }
        if trajectory.untrained:
            row["untrained"] = trajectory.untrained
        row |= {name: self.tags[name] for name in ("rewards", "parent", "shared_turns") if name in self.tags}
        segments = [
            {"ids": each.peek("ids"), "mask": each.peek("mask"), "logprobs": plain(each.peek("logprobs"))}
            for each in trajectory.segments
        ]
        return plain(row) | {"segments": segments}

    def table_row(self) -> dict[str, Any]:
        """The row that `dataframe` shows: flat, with a column for each counter and each named reward."""
        trajectory = self.trajectory
        tags = self.tags
        row = self._labels() | {"source": tags.get("source")}
        row |= {"reward": trajectory.reward, "stop_reason": trajectory.stop_reason.value, "turns": trajectory.num_turns}
        row |= {name: tags.get(name) for name in ("tokens", "sampled_tokens")}
        prompt = prompt_of(trajectory.messages, trajectory.num_turns)
        row |= {"error": trajectory.error, "prompt": prompt, "answer": trajectory.final_answer}
        extras = {"tool_calls": 0, "tool_errors": 0} | trajectory.counters
        extras |= {f"reward/{name}": value for name, value in tags.get("rewards", {}).items()}
        return row | {name: value for name, value in extras.items() if name not in row}

    def _labels(self) -> dict[str, Any]:
        labels = {"id": self.key} | {name: self.tags.get(name) for name in ("group", "step", "task_id")}
        return labels | {"role": self.trajectory.role} if self.trajectory.role else labels


def prompt_of(messages: list[Message], turns: int) -> str:
    """The last user message before the model's first reply. Earlier ones are usually worked examples."""
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    opening = messages[: replies[max(0, len(replies) - turns)]] if replies and turns else messages
    return next((text_of(message) for message in reversed(opening) if message["role"] == "user"), "")


class EpisodeRow:
    """The token fields hold, back to back, what each segment adds to the one that it forks from.

    `layout` says where each forks and ends, and what the row refers to.
    """

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._layout = json.loads(bytes(view(cells["layout"])))

    @classmethod
    def of(cls, trajectory: Trajectory, task: Task, group: str, encoder: Encoder) -> tuple[Self, dict[str, Image]]:
        """The row, and its images by digest. Their files go into the encoder's blobs."""
        stretches = stretches_of(trajectory.segments)
        segments = [stretch.own for stretch in stretches]
        images = {placed.image.digest: placed.image for segment in segments for placed in segment.images}
        files = {digest: encoder.encode(image.url) for digest, image in images.items() if _is_file(image)}
        record = vars(trajectory) | {"segments": None, "turns": [asdict(turn) for turn in trajectory.turns]}
        record.pop("tokenizer", None)  # it only serves to display the tokens
        cells = {"record": _json_cell(encoder.encode({"trajectory": record, "task": task}))}
        layout: dict[str, Any] = {
            "group": group,
            "blobs": list(encoder.blobs),
            "lengths": {name: [len(getattr(segment, name)) for segment in segments] for name in PER_TOKEN},
            "images": [[(int(p.start), int(p.end), p.image.digest) for p in segment.images] for segment in segments],
        }
        if files:
            layout["files"] = files
        if any(stretch.start for stretch in stretches):
            layout["forks"] = [(stretch.parent, stretch.start) for stretch in stretches]
        cells["layout"] = _json_cell(layout)
        for name, declared in PER_TOKEN.items():
            values = to_array([*chain(*(vars(segment)[name] for segment in segments))], declared["dtype"])
            cells[name] = (values.dtype.name, values.shape, True), values.view(np.uint8), 0, values.nbytes
        return cls(cells), images

    def shared_keys(self, partition: str, *, images_only: bool = False) -> dict[str, str]:
        """The rows that this one needs from PIXELS or BLOBS: their keys by digest."""
        layout = self._layout
        files = layout.get("files", {})
        if partition == PIXELS:
            digests = [digest for placed in layout["images"] for _, _, digest in placed if digest not in files]
        else:
            digests = [file["blob"] for file in files.values()] if images_only else layout["blobs"]
        return {digest: f"{layout['group']}/{digest}" for digest in digests}

    def image_urls(self, blobs: Mapping[str, bytes]) -> dict[str, str]:
        """The images that are stored as their files, by digest."""
        return decode(self._layout.get("files", {}), blobs)

    def segments(self, images: Mapping[str, Image]) -> list[Segment]:
        segments = [
            Segment(images=[PlacedImage(start=start, end=end, image=images[digest]) for start, end, digest in placed])
            for placed in self._layout["images"]
        ]
        stored = self._layout["lengths"]
        for name, lengths in stored.items():
            values = from_buffer(view(self.cells[name]), PER_TOKEN[name]["dtype"], sum(lengths))
            for segment, (start, end) in zip(segments, pairwise(accumulate(lengths, initial=0)), strict=True):
                vars(segment)[name] = values[start:end]
        if stored.keys() != PER_TOKEN.keys():  # A row that was stored before a field was declared gets its filler.
            segments = [segment.fill() for segment in segments]
        forks = self._layout.get("forks") or [(None, 0)] * len(segments)
        return segments_of([Stretch(parent, start, own) for (parent, start), own in zip(forks, segments, strict=True)])

    def episode(self, key: str, tags: Tags, images: Mapping[str, Image], blobs: Mapping[str, bytes]) -> Episode:
        record = decode(json.loads(bytes(view(self.cells["record"]))), blobs)
        fields = record["trajectory"]
        fields |= {
            "segments": self.segments(images),
            "turns": [Turn(**turn) for turn in fields["turns"]],
            "stop_reason": StopReason(fields["stop_reason"]),
            "reward": tags.get("reward", fields["reward"]),
        }
        return Episode(key=key, task=record["task"], trajectory=Trajectory(**fields), tags=tags)


def _is_file(image: Image) -> bool:
    """Whether its file says it all. Tensors that no processor of ours made have to be stored."""
    return bool(image.url) and (isinstance(image.inputs, FileInputs) or not image.inputs)


def _json_cell(value: Any) -> Cell:
    return bytes_cell(json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass"))
