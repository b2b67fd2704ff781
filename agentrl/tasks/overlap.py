"""Counting the held-out rows that are also trained on."""

import logging
import time
from collections import Counter

from agentrl.tasks.task_set import TaskSet

logger = logging.getLogger(__name__)

SEARCH_SECONDS = 30
"""Millions of training rows must not hold up the start."""


def warn_of_overlap(held_out: TaskSet, name: str, trained: list[TaskSet]) -> None:
    """Warn if held-out rows are trained on. Rows are the same if their prompts are, whatever their other columns."""
    unseen = Counter(held_out.prompt_hashes())
    if len(unseen) == 1 < unseen.total():  # copies of one row stand for an env that makes its problems from seeds
        return
    shared = 0
    extent = ""
    deadline = time.monotonic() + SEARCH_SECONDS
    for searched, prompt in enumerate((prompt for tasks in trained for prompt in tasks.prompt_hashes()), 1):
        shared += unseen.pop(prompt, 0)
        if time.monotonic() > deadline:
            extent = f" (among the first {searched:,} training rows; the rest were not searched)"
            break
    if shared:
        counted = f"{shared} of the {held_out.size} rows of {name}"
        logger.warning("%s are also trained on%s, so they are not held out", counted, extent)
    elif extent:
        logger.warning("no row of %s is also trained on%s", name, extent)
