"""Train tool-using language-model agents with reinforcement learning.

Names load on first use, so that the command line, and processes that need one small part, start at once.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from agentrl import *` must not replace a user's own `tools` or `tasks` with a subpackage.
__all__ = [name for name in _names if name not in {"chat", "envs", "rewards", "store", "tasks", "testing", "tools"}]
