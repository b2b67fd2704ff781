"""Finding a test's own processes in a workspace, from outside it."""

import asyncio
import json
import random

import psutil


def sleeper():
    """A long `sleep` with a command line that no other process has."""
    return f"sleep 120.{random.SystemRandom().randrange(10**9)}"


def marked(command):
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if each.info["cmdline"] == command.split()]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def call(command):
    """A reply that runs a command, as SmolLM2 writes it."""
    return f"CALL bash {json.dumps({'command': command})}"
