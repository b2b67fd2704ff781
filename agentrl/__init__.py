"""Train tool-using language-model agents with reinforcement learning.

Names load on first use, so that the command line, and processes that need one small part, start at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
