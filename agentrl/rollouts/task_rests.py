"""Letting tasks that give no signal sit out some of their turns."""

from collections.abc import Mapping, Sequence

from agentrl.rollouts.group import Group


class TaskRests:
    """After each group in a row whose rewards are all equal, a task sits out 1, 3, 7... turns, up to `longest`.

    Nothing here is random, so `counts` is all that a resumed run needs.
    """

    def __init__(self, longest: int, counts: Mapping[str, Sequence[int]]) -> None:
        self._longest = longest
        self.counts = dict(counts)
        """For each task whose last group had no signal: the length of its rest, and the turns left of it."""

    def sits_out(self, task: str) -> bool:
        """Whether the task passes the turn that has come to it."""
        length, left = self.counts.get(task, (0, 0))
        if left:
            self.counts[task] = (length, left - 1)
        return left > 0

    def see(self, task: str, group: Group) -> None:
        """Note a group of the task. One that an outage left with nothing to compare shows nothing."""
        if group.rewards_differ:
            self.counts.pop(task, None)
        elif any(len(seats.rewards) > 1 for seats in group.by_role().values()):
            previous, _ = self.counts.get(task, (0, 0))
            length = min(2 * previous + 1, self._longest)
            self.counts[task] = (length, length)
