"""Mathematical equality, by math-verify, in worker processes: `9^{9^{9^9}}` can be stopped in no other way."""

import logging
import resource
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from agentrl.calling import DeadlineExceeded
from agentrl.errors import import_extra
from agentrl.messages import Task
from agentrl.rewards.answers import accepted_answers
from agentrl.rewards.processes import ProcessPool
from agentrl.trajectory import Trajectory

logger = logging.getLogger(__name__)

_WORKER_BYTES = 2 << 30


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
            # This raises again if the reference or the machine is at fault, and not the answer.
            self._pool.run(answers, "0", timeout=self.timeout)
            logger.warning("math_match gave 0 to an answer that took over %g s to compare", self.timeout)
            return 0.0

    async def aclose(self) -> None:
        await self._pool.aclose()


def _start() -> Callable[[list[str], str], bool]:
    import_extra("math_verify", "math")
    from agentrl.rewards.maths_reading import matches

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or hard > _WORKER_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_WORKER_BYTES, hard))

    matches(["\\frac{1}{2}"], "$x$")  # the first call builds the grammar, which must not count against a deadline
    return matches


math_match = MathMatch()
