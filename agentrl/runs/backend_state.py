"""A backend's state on disk: one safetensors file for each rank that wrote it. Any number of ranks can read them.

A key is `PART/NAME`: `weight`, or an entry of the optimizer's state, and a parameter's name. A file holds some rows of
each tensor, and its metadata says which comes first.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.runs.checksums import DamagedFile

FORMAT = "1"
PARTS = ("weight", "step", "exp_avg", "exp_avg_sq")


def state_files(folder: Path, ranks: int) -> list[Path]:
    return [folder / f"backend{f'-{rank}' if rank else ''}.safetensors" for rank in range(ranks)]


def write_state(folder: Path, rank: int, ranks: int, tensors: dict[str, Tensor], first_rows: Mapping[str, int]) -> None:
    metadata = {"version": FORMAT, "ranks": str(ranks), "first_rows": json.dumps(first_rows)}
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


def read_state(folder: Path, first_rows: Mapping[str, int], target: Callable[[str, str, bool], Tensor]) -> None:
    """Fills `target(part, name, is_scalar)`, which starts at the name's first row, reading only the rows it needs."""
    filled: Counter[str] = Counter()
    wanted: dict[str, int] = {}
    try:
        with safe_open(state_files(folder, 1)[0], "pt") as first:
            metadata = first.metadata() or {}
        if (version := metadata.get("version", FORMAT)) != FORMAT:
            raise ConfigError(f"{folder} has format {version}, and this agentrl reads format {FORMAT}; upgrade it")
        for file in state_files(folder, int(metadata.get("ranks", 1))):
            with safe_open(file, "pt") as stored:
                starts = json.loads((stored.metadata() or {}).get("first_rows", "{}"))
                for key in stored.keys():  # noqa: SIM118 (it is not iterable)
                    part, name = key.split("/", 1)
                    rows = stored.get_slice(key)
                    if part not in PARTS:
                        raise ConfigError(f"{file} is damaged: it holds the unknown tensor {key}")
                    if name not in first_rows:
                        raise ConfigError(f"{file} is of another model: this one does not train {name}")
                    into = target(part, name, not rows.get_shape())
                    if not rows.get_shape():
                        into.copy_(stored.get_tensor(key))
                        continue
                    shift = starts.get(name, 0) - first_rows[name]
                    begin = max(shift, 0)
                    end = min(shift + rows.get_shape()[0], len(into))
                    wanted[key] = len(into)
                    if begin < end:
                        into[begin:end] = rows[begin - shift : end - shift]
                        filled[key] += end - begin
    except ConfigError:
        raise
    except (OSError, SafetensorError, ValueError) as error:
        raise ConfigError(f"cannot read the checkpoint {folder}: {error}") from error
    needed = {f"weight/{name}" for name in first_rows if target("weight", name, False).ndim}
    # Release 0.1.0 adapted no experts or state-space outputs. Their adapters start afresh, which changes nothing.
    needed -= {key for key in needed - wanted.keys() if wanted and ".lora_" in key}
    if lacking := sorted(key for key in needed | wanted.keys() if filled[key] != wanted.get(key)):
        raise ConfigError(f"the checkpoint {folder} lacks all or part of {lacking[0]}")
