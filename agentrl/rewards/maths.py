"""Mathematical equality, by math-verify, in worker processes: `9^{9^{9^9}}` can be stopped in no other way."""

import logging
import re
import resource
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar

from agentrl.calling import DeadlineExceeded
from agentrl.errors import TaskError, import_extra
from agentrl.messages import Task
from agentrl.rewards.answers import accepted_answers
from agentrl.rewards.processes import ProcessPool
from agentrl.trajectory import Trajectory

logger = logging.getLogger(__name__)

_WORKER_BYTES = 2 << 30
_MARKED = re.compile(r"(?:^|\s)####[ \t]*([^\n#]+)\Z")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_COMMAND = re.compile(r"\\[A-Za-z]+(\{[^{}]*\})?")
_PROSE = re.compile(r"\n|[A-Za-z]{2}(:|'s|[,.]? \w)|\w [A-Za-z]{2}|</|^\*\*|[€£¥]")
"""A word beside another word or a number, markup, or money. Letters as in `2xy + z` are a formula."""


@dataclass(frozen=True, kw_only=True)
class MathMatch:
    """1 if the final answer equals the reference as mathematics, and otherwise 0."""

    column: str | None = None
    timeout: float = 10.0
    """Seconds for one comparison."""
    _pool: ProcessPool = field(default_factory=lambda: ProcessPool(_start), init=False, repr=False, compare=False)
    needs_extra: ClassVar = ("math_verify", "math")
    __name__ = "math_match"

    def __call__(self, trajectory: Trajectory, task: Task) -> float:
        answers = [str(answer).strip() for answer in accepted_answers(task, self.column)]
        if not trajectory.final_answer:
            return 0.0
        try:
            return float(self._pool.run(answers, trajectory.final_answer, timeout=self.timeout))
        except DeadlineExceeded:
            # An error would take the episode out of the loss, so a policy could escape a penalty by stalling its
            # scorer. This raises again if the reference or the machine is at fault, and not the answer.
            self._pool.run(answers, "0", timeout=self.timeout)
            logger.warning("math_match gave 0 to an answer that took over %g s to compare", self.timeout)
            return 0.0

    async def aclose(self) -> None:
        await self._pool.aclose()


def _start() -> Callable[[list[str], str], bool]:
    math_verify = import_extra("math_verify", "math")
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or hard > _WORKER_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_WORKER_BYTES, hard))

    # The library's own timeouts are off: they give a score of 0, and cannot interrupt big-number arithmetic.
    def parse(text: str) -> list[Any]:
        return math_verify.parse(text, parsing_timeout=None)

    def matches(references: list[str], given: str) -> bool:
        expected = [parse(_delimited(reference)) for reference in references]
        if not all(expected):
            raise TaskError(f"math-verify finds no answer in the reference {references!r:.200}")
        found = parse(_delimited(given))
        return any(math_verify.verify(gold, found, timeout_seconds=None) for gold in expected)

    matches(["\\frac{1}{2}"], "$x$")  # the first call builds the grammar, which must not count against a deadline
    return matches


def _delimited(text: str) -> str:
    """math-verify reads LaTeX only between delimiters; outside them it would take `2\\sqrt{3}` for 2."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    marked = _MARKED.search(text)
    if marked and "\\boxed" not in text:
        text = marked[1].strip()
    if _NUMBER.fullmatch(text):
        return f"${Decimal(text):f}$"
    if re.search(r"(?<!\\)\$|\\boxed|\\\(|\\\[", text):
        return text
    prose = _PROSE.search(_COMMAND.sub("+", text))
    return text if prose else f"${text.rstrip('.')}$"


math_match = MathMatch()
