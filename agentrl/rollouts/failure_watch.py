"""Warning of failures, and stopping a recipe that does nothing but fail."""

import logging

from agentrl.errors import AgentRLError
from agentrl.rollouts.group import Group
from agentrl.rollouts.outcomes import Outcome

logger = logging.getLogger(__name__)

MAX_WARNINGS = 20
MAX_LEFT_OUT_TASKS = 16
MAX_SKIPPED_TASKS = 500
"""Higher, since a task that never starts costs next to nothing."""
MAX_FIRST_ERRORS = 128
"""Episodes. A weak policy may make its agent raise nine times in ten, and still learn."""
MAX_LATER_ERRORS = 1024


class FailureWatch:
    """Sees each group as it is handed over, and raises after too many failures in a row."""

    def __init__(self, *, has_run: bool = False) -> None:
        self.has_run = has_run
        """Whether the recipe is known to work, since some episode got through without an error."""
        self._errors = 0
        self._left_out = 0
        self._skipped = 0
        self._warned: set[str] = set()

    def see(self, group: Group) -> None:
        self.warn(group)
        if group.has_run and (group.rewards or not group.problem):
            self.has_run = True
            self._errors = self._left_out = self._skipped = 0
        elif group.skipped:
            self._skipped += 1
        elif group.rewards:
            self._errors += group.size - group.count(Outcome.LEFT_OUT)
        else:
            self._left_out += 1
        if self._errors >= (MAX_LATER_ERRORS if self.has_run else MAX_FIRST_ERRORS):
            raise AgentRLError(f"{self._errors} episodes in a row ended in an error. The last: {group.explanation}")
        if self._left_out >= MAX_LEFT_OUT_TASKS or self._skipped >= MAX_SKIPPED_TASKS:
            tasks = self._left_out + self._skipped
            raise AgentRLError(f"{tasks} tasks in a row gave no reward. The last: {group.explanation}")

    def warn(self, group: Group) -> None:
        """Log a group's problem, the first time that it is met."""
        problem = group.problem
        if not problem or problem in self._warned or len(self._warned) >= MAX_WARNINGS:
            return
        self._warned.add(problem)
        if group.skipped:
            logger.warning("skipped a task: %s", problem)
        elif group.is_complete:
            logger.warning("an episode failed, which counts against the policy: %s", problem)
        else:
            logger.warning("an episode has no reward, and is left out: %s", problem)
