"""reasoning-gym's generated problems, as tasks and a one-turn env."""

import asyncio
import functools
import inspect
import pickle
import re
from typing import Any

from agentrl.calling import call
from agentrl.envs.protocol import Step
from agentrl.errors import AgentRLError, ConfigError, import_extra
from agentrl.messages import Message, Task, text_of
from agentrl.sampling import derive_seed
from agentrl.tools import ToolError
from agentrl.tools.sandbox import Interpreter

SCORE_TIMEOUT = 30.0

# The package's own __init__ is skipped: it imports every data set, and a plotting library that needs threads.
_SCORE = """
import importlib.util, pickle, sys
sys.modules["reasoning_gym"] = importlib.util.module_from_spec(importlib.util.find_spec("reasoning_gym"))
dataset, answer, entry = pickle.loads({!r})
"""


class ReasoningGymEnv:
    """Asks for the answer in <answer> tags and scores only that, since scorers give credit for a substring."""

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
        if not (opened and closed):
            return Step(reward=0.0, done=True)
        if _evaluates_answers(self._dataset.__class__):
            return Step(reward=await self._score_in_sandbox(answer.strip()), done=True)
        return Step(reward=await call(self._dataset.score_answer, answer.strip(), self._entry), done=True)

    async def _score_in_sandbox(self, answer: str) -> float:
        interpreter = await Interpreter.start(memory=2**30, disk=2**20, keep=1000)
        try:
            loaded, output = await interpreter.run(_SCORE.format(pickle.dumps((self._dataset, answer, self._entry))))
            if not loaded:
                raise AgentRLError(f"reasoning-gym's scorer did not load in the sandbox: {output}")
            try:
                scoring = interpreter.run("print('', float(dataset.score_answer(answer, entry)))")
                scored, output = await asyncio.wait_for(scoring, SCORE_TIMEOUT)
            except (ToolError, TimeoutError):  # the answer crashed or stalled its scorer
                return 0.0
            return min(1.0, float(output.split()[-1])) if scored and output else 0.0
        finally:
            await interpreter.stop()


@functools.cache
def _evaluates_answers(kind: Any) -> bool:
    """Some scorers run the answer as Python. A composite hands it to others, which may."""
    source = inspect.getsource(kind.score_answer)
    return kind.__name__ == "CompositeDataset" or bool(re.search(r"\b(eval|exec|parse_expr|sympify)\(", source))


@functools.lru_cache(maxsize=256)
def _dataset(pickled_source: bytes) -> Any:
    """Some data sets read word lists when they are made. The key is pickled because a config may hold lists."""
    source = pickle.loads(pickled_source)
    library = import_extra("reasoning_gym", "reasoning-gym")
    try:
        return library.create_dataset(**source)
    except (ValueError, TypeError, AssertionError) as error:
        raise ConfigError(f"reasoning-gym cannot make {source['name']!r}: {error}") from error
