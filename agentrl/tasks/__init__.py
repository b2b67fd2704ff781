"""Tasks from files, data sets, lists and generators, in a seeded order that one integer resumes."""

from agentrl.tasks.source import Source
from agentrl.tasks.task_set import Draw, TaskSet

__all__ = ["Draw", "Source", "TaskSet"]
