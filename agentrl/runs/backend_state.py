"""A backend's state on disk: one safetensors file for each rank that wrote it. Any layout of ranks can read them.

A key is `PART/NAME`: `weight`, or an entry of the optimizer's state, and a parameter's name. A file holds a block of
each tensor, and its metadata says at which row and column that begins.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.runs.checksums import DamagedFile

FORMAT = "1"
PARTS = ("weight", "step", "exp_avg", "exp_avg_sq")


class Corner(NamedTuple):
    """Where a block begins in its whole tensor."""

    row: int = 0
    column: int = 0


def state_files(folder: Path, ranks: int) -> list[Path]:
    return [folder / f"backend{f'-{rank}' if rank else ''}.safetensors" for rank in range(ranks)]


def write_state(folder: Path, rank: int, ranks: int, tensors: dict[str, Tensor], corners: Mapping[str, Corner]) -> None:
    metadata = {
        "version": FORMAT,
        "ranks": str(ranks),
        "first_rows": json.dumps({name: corner.row for name, corner in corners.items()}),
        "first_columns": json.dumps({name: corner.column for name, corner in corners.items() if corner.column}),
    }
    save_file(tensors, state_files(folder, ranks)[rank], metadata)


def check_state(folder: Path) -> None:
    """For a checkpoint without checksums: notice a file that is cut short, or a rank's that is missing."""
    files = state_files(folder, 1) if any(folder.glob("backend*.safetensors")) else []  # a user's backend has others
    for file in files:
        try:
            with safe_open(file, "pt") as stored:
                ranks = int((stored.metadata() or {}).get("ranks", 1))
        except (FileNotFoundError, SafetensorError, ValueError) as error:
            raise DamagedFile(f"{file} is damaged or missing: {error}") from error
        files += state_files(folder, ranks)[len(files) :]


def read_state(folder: Path, corners: Mapping[str, Corner], target: Callable[[str, str, bool], Tensor]) -> None:
    """Fills `target(part, name, is_scalar)`, which begins at the name's corner, reading only what it needs."""
    filled: Counter[str] = Counter()
    wanted: dict[str, int] = {}
    try:
        with safe_open(state_files(folder, 1)[0], "pt") as first:
            metadata = first.metadata() or {}
        if (version := metadata.get("version", FORMAT)) != FORMAT:
            raise ConfigError(f"{folder} has format {version}, and this agentrl reads format {FORMAT}; upgrade it")
        for file in state_files(folder, int(metadata.get("ranks", 1))):
            with safe_open(file, "pt") as stored:
                first_rows = json.loads((stored.metadata() or {}).get("first_rows", "{}"))
                first_columns = json.loads((stored.metadata() or {}).get("first_columns", "{}"))
                for key in stored.keys():  # noqa: SIM118 (it is not iterable)
                    part, name = key.split("/", 1)
                    block = stored.get_slice(key)
                    if part not in PARTS:
                        raise ConfigError(f"{file} is damaged: it holds the unknown tensor {key}")
                    if name not in corners:
                        raise ConfigError(f"{file} is of another model: this one does not train {name}")
                    into = target(part, name, not block.get_shape())
                    if not block.get_shape():
                        into.copy_(stored.get_tensor(key))
                        continue
                    corner = Corner(first_rows.get(name, 0), first_columns.get(name, 0))
                    wanted[key] = into.numel()
                    filled[key] += _copy_overlap(block, corner, into, corners[name])
    except ConfigError:
        raise
    except (OSError, SafetensorError, ValueError) as error:
        raise ConfigError(f"cannot read the checkpoint {folder}: {error}") from error
    needed = {f"weight/{name}" for name in corners if target("weight", name, False).ndim}
    # Release 0.1.0 adapted no experts or state-space outputs. Their adapters start afresh, which changes nothing.
    needed -= {key for key in needed - wanted.keys() if wanted and ".lora_" in key}
    if lacking := sorted(key for key in needed | wanted.keys() if filled[key] != wanted.get(key)):
        raise ConfigError(f"the checkpoint {folder} lacks all or part of {lacking[0]}")


def weight_names(folder: Path) -> set[str]:
    """The parameters that a checkpoint holds."""
    check_state(folder)
    names = set()
    for file in folder.glob("backend*.safetensors"):
        with safe_open(file, "pt") as stored:
            keys = stored.keys()
        names |= {key.removeprefix("weight/") for key in keys if key.startswith("weight/")}
    return names


def read_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    """Fill these whole parameters. Other parameters and the optimizer's state are not read."""

    def target(part: str, name: str, is_scalar: bool) -> Tensor:
        if part == "weight" and name in weights:
            return weights[name]
        return torch.empty(() if is_scalar else 0)

    read_state(folder, dict.fromkeys(weight_names(folder), Corner()), target)


def _copy_overlap(block: Any, block_corner: Corner, into: Tensor, corner: Corner) -> int:
    """Copy what a stored block has of another block of the same tensor. Returns how many numbers that is."""
    source = []
    target = []
    axes = zip(block_corner, corner, block.get_shape(), into.shape, strict=False)
    for stored_start, start, stored_size, size in axes:
        begin = max(stored_start, start)
        end = min(stored_start + stored_size, start + size)
        if begin >= end:
            return 0
        source.append(slice(begin - stored_start, end - stored_start))
        target.append(slice(begin - start, end - start))
    return into[tuple(target)].copy_(block[tuple(source)]).numel()
