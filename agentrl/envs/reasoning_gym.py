"""reasoning-gym's generated problems, as tasks and a one-turn env."""

import asyncio
import functools
import inspect
import math
import pickle
import re
from typing import Any

from agentrl.calling import call
from agentrl.envs.protocol import Step
from agentrl.errors import ConfigError, import_extra
from agentrl.messages import Message, Task, text_of
from agentrl.sampling import derive_seed
from agentrl.tools import ToolError
from agentrl.tools.sandbox import Interpreter

SCORE_TIMEOUT = 30.0
_NONSENSE = "banana"
_NOT_A_NUMBER = re.compile(r"(?<![a-z])(nan|inf|infinity)[ij]?(?![a-z])")
_FULL_MARKS = 1 - 1e-9

# The package's own __init__ is skipped: it imports every data set, and a plotting library that needs threads.
_SCORE = """
import importlib.util, pickle, sys
sys.modules["reasoning_gym"] = importlib.util.module_from_spec(importlib.util.find_spec("reasoning_gym"))
dataset, entry = pickle.loads({!r})
"""


class ReasoningGymEnv:
    """Asks for the answer in <answer> tags, and gives 1 if it is right and otherwise 0.

    The library's partial credit is not passed on, because nonsense earns it in most data sets.
    """

    @staticmethod
    def tasks(name: str, size: int, *, seed: int = 0, **config: Any) -> list[Task]:
        """Problems are generated when they are played. Each seed gives other problems; `config` sets difficulty."""
        # The library seeds problem i with seed + i, so seeds 0 and 1 would share all problems but one.
        source = {"name": name, "seed": derive_seed(name, seed) % 2**31, "size": size, **config}
        _dataset(pickle.dumps(source))
        return [{"dataset": source, "index": index} for index in range(size)]

    def reset(self, task: Task) -> str:
        self._dataset = _dataset(pickle.dumps(task["dataset"]))
        self._entry = self._dataset[task["index"]]
        return f"{self._entry['question'].rstrip()}\n\nGive your final answer between <answer> and </answer>."

    async def step(self, message: Message) -> Step:
        _, opened, rest = text_of(message).rpartition("<answer>")
        answer, closed, _ = rest.partition("</answer>")
        is_right = bool(opened and closed) and await self._is_right(answer.strip())
        return Step(reward=float(is_right), done=True)

    async def _is_right(self, answer: str) -> bool:
        """The scorer must give full marks. Some give those too easily, so other text than the reference is checked."""
        if answer == self._entry["answer"]:  # codeio's scorer rejects some of its own answers
            return True
        given = answer.casefold()
        reference = str(self._entry["answer"]).strip().casefold()
        if not await self._has_full_marks(answer):
            return False
        if given == reference:
            return True
        if _NOT_A_NUMBER.search(given) and not _NOT_A_NUMBER.search(reference):  # NaN passes many tests of distance
            return False
        given_number, reference_number = _number(given), _number(reference)
        if given_number is not None and reference_number is not None:
            return math.isclose(given_number, reference_number, rel_tol=0.01, abs_tol=1e-9)
        # A scorer that accepts nonsense, alone or after the reference, has said nothing about this answer.
        decoy = f"{self._entry['answer']} {_NONSENSE}" if given.startswith(reference) else _NONSENSE
        return not await self._has_full_marks(decoy)

    async def _has_full_marks(self, answer: str) -> bool:
        if _evaluates_answers(self._dataset.__class__):
            return await self._score_in_sandbox(answer) >= _FULL_MARKS
        try:
            return await call(self._dataset.score_answer, answer, self._entry) >= _FULL_MARKS
        except Exception:  # the answer is not in the form that the scorer reads
            return False

    async def _score_in_sandbox(self, answer: str) -> float:
        interpreter = await Interpreter.start(memory=2**30, disk=2**20, keep=1000)
        try:
            loaded, output = await interpreter.run(_SCORE.format(pickle.dumps((self._dataset, self._entry))))
            if not loaded:
                raise ConfigError(f"reasoning-gym's scorer did not load in the sandbox: {output}")
            try:
                scoring = interpreter.run(f"print('', float(dataset.score_answer({answer!r}, entry)))")
                scored, output = await asyncio.wait_for(scoring, SCORE_TIMEOUT)
            except (ToolError, TimeoutError):  # the answer crashed or stalled its scorer
                return 0.0
            return (_number(output.rpartition(" ")[2]) or 0.0) if scored else 0.0
        finally:
            await interpreter.stop()


def _number(text: str) -> float | None:
    """The value of a decimal or a fraction, or None."""
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return None


@functools.cache
def _evaluates_answers(kind: Any) -> bool:
    """Whether a data set's scorer may run the answer as Python. A composite may, as it calls other scorers."""
    source = inspect.getsource(kind.score_answer)
    return kind.__name__ == "CompositeDataset" or bool(re.search(r"\b(eval|exec|parse_expr|sympify)\(", source))


@functools.lru_cache(maxsize=256)
def _dataset(pickled_source: bytes) -> Any:
    """The data set, cached because some read word lists. The key is pickled because a config may hold lists."""
    source = pickle.loads(pickled_source)
    library = import_extra("reasoning_gym", "reasoning-gym")
    try:
        return library.create_dataset(**source)
    except (ValueError, TypeError, AssertionError) as error:
        raise ConfigError(f"reasoning-gym cannot make {source['name']!r}: {error}") from error
