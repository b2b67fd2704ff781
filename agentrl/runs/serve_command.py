"""The flags of `agentrl serve`. Nothing heavy is imported until it runs."""

import argparse
import contextlib
from dataclasses import fields
from typing import Any

from agentrl.errors import ConfigError
from agentrl.server.limits import Limits


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    """All but the recipe's settings. A flag that is not given is left out of the arguments."""
    absent: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="a bundled recipe or a .py file", **absent)
    parser.add_argument("--model", help="a hub name or a folder; needed if there is no recipe", **absent)
    parser.add_argument("--out", metavar="DIR", required=True, help="where finished sessions are stored")
    parser.add_argument("--port", type=int, help="0 picks a free one (8000)", **absent)
    parser.add_argument("--host", help="any but a loopback address needs an API key (127.0.0.1)", **absent)
    parser.add_argument("--api-key", help="better given as AGENTRL_API_KEY, which other users cannot see", **absent)
    parser.add_argument("--train", action="store_true", help="learn from the sessions that clients finish", **absent)
    group = parser.add_argument_group("limits")
    for spec in fields(Limits):
        about, flag = spec.metadata["about"], f"--{spec.name.replace('_', '-')}"
        if spec.type is bool:
            group.add_argument(flag, action="store_true", help=about, **absent)
        else:
            kind: Any = spec.type
            group.add_argument(flag, type=kind, metavar="N", help=f"{about} ({spec.default:g})", **absent)


def run_serve(out: str, recipe: str | None = None, command: str = "serve", **options: Any) -> None:
    if recipe is None and "model" not in options:
        raise ConfigError("serve needs a RECIPE or --model")
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        # Each client takes a file descriptor, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    from agentrl.recipe import Recipe
    from agentrl.runs.serving import serve

    serve(Recipe.load(recipe) if recipe else options["model"], out, **options)
