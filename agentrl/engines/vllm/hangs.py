"""Telling a server that hangs from one that is only busy."""

import asyncio
import re
import time
from collections.abc import Callable

from agentrl.engines.vllm.client import Client
from agentrl.errors import EngineError

POLL_SECONDS = 5
HANG_SECONDS = 40
PROGRESS = re.compile(r"^vllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage_perc)\b.*$", re.MULTILINE)
"""A long prompt gives no token until its end, but each chunk of it takes more of the cache."""


async def until_hung(client: Client, is_quiet: Callable[[], bool]) -> str:
    """Wait until the server hangs, and say how that showed.

    `is_quiet` tells whether requests have waited, with no token for any, since it was last called.
    """
    moved = time.monotonic()
    unanswered = 0
    progress: list[str] = []
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if not is_quiet():
            moved = time.monotonic()
            unanswered = 0
            continue
        try:
            latest = PROGRESS.findall(await asyncio.wait_for(client.text("/metrics"), POLL_SECONDS))
        except TimeoutError:
            unanswered += 1  # Counted, not timed: it may be this process that stood still.
            if unanswered * 2 * POLL_SECONDS >= HANG_SECONDS:
                return f"it has answered nothing for {HANG_SECONDS} s"
            continue
        except EngineError:  # a server that is gone fails its requests too, and one without metrics is not watched
            latest = []
        unanswered = 0
        answered = time.monotonic()
        if latest != progress or not latest:
            progress = latest
            moved = answered
        elif answered - moved > HANG_SECONDS + client.pass_seconds:
            return f"it has computed nothing for {answered - moved:.0f} s"
