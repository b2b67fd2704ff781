"""The `agentrl` command. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentrl.concurrency import Terminated, run_blocking
from agentrl.errors import AgentRLError
from agentrl.runs.serve_command import add_serve_arguments, run_serve
from agentrl.settings import Settings, value_type
from agentrl.terminal import printable

if TYPE_CHECKING:
    from agentrl.recipe import Recipe


def _train(recipe: "Recipe", out: str, overrides: dict[str, Any]) -> None:
    from agentrl.runs.training import train

    train(recipe, out, **overrides)


def _rollout(recipe: "Recipe", out: str, overrides: dict[str, Any]) -> None:
    from agentrl.runs.passes import roll_out

    print(json.dumps(run_blocking(roll_out(recipe.override(**overrides), out))))


def _eval(recipe: "Recipe", out: str | None, overrides: dict[str, Any]) -> None:
    from agentrl.runs.passes import evaluate

    print(json.dumps(evaluate(recipe, out, **overrides)))


def _check(recipe: "Recipe", out: None, overrides: dict[str, Any]) -> None:
    from agentrl.runs.check import check

    run_blocking(check(recipe.override(**overrides)))


RECIPE_COMMANDS = {
    "train": (_train, "train a recipe; the same command on the same folder resumes"),
    "rollout": (_rollout, "store group-size episodes of each task, without training"),
    "eval": (_eval, "print the metrics of a pass over the held-out tasks"),
    "check": (_check, "show one episode and check the template, tasks and engine, before a long run"),
}


def _run_recipe(command: str, recipe: str, out: str | None = None, **overrides: Any) -> None:
    from agentrl.recipe import Recipe

    RECIPE_COMMANDS[command][0](Recipe.load(recipe), out, overrides)  # type: ignore[operator]


def _export(command: str, folder: Path, file: Path) -> None:
    from agentrl.store import export_episodes
    from agentrl.trainers.run_folder import read_identity

    read_identity(folder)
    print(f"wrote {export_episodes(folder / 'store', file)} episodes to {file}")


def _view(command: str, **options: Any) -> None:
    from agentrl.viewer.app import view

    run_blocking(view(**options))


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each overrides the recipe, which overrides the default shown.")
    for spec in fields(Settings):
        kind, about, choices = value_type(spec.type), spec.metadata["about"], spec.metadata["choices"]
        options: dict[str, Any] = {"type": kind, "metavar": "|".join(choices) or kind.__name__.upper()}
        group.add_argument(
            f"--{spec.name.replace('_', '-')}",
            help=about if spec.default is None else f"{about} ({spec.default})",
            **({"action": argparse.BooleanOptionalAction} if kind is bool else options),
        )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agentrl", description="Train tool-using agents with reinforcement learning.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, about: str) -> argparse.ArgumentParser:
        usage = f"%(prog)s RECIPE{' --out DIR' * (name in ('train', 'rollout'))} [options]"
        return commands.add_parser(
            name,
            help=about,
            description=about,
            usage=usage if name in RECIPE_COMMANDS else None,
            argument_default=argparse.SUPPRESS,
        )

    for name, (_, about) in RECIPE_COMMANDS.items():
        command = add_command(name, about)
        command.set_defaults(run=_run_recipe)
        command.add_argument("recipe", metavar="RECIPE", help="calculator, vision, or a .py file that defines `recipe`")
        if name != "check":
            command.add_argument("--out", metavar="DIR", required=name != "eval", help="the run's folder")
        command.add_argument("--model", help="a hub name or a folder")
        command.add_argument("--tasks", help="a file, or a hub data set as NAME[:CONFIG[:SPLIT]]")
        command.add_argument("--eval-tasks", metavar="TASKS", help="held-out tasks, given in the same way")
        if name == "train":
            command.add_argument("--data", help="conversations or texts to imitate: as for tasks, or a run folder")
            command.add_argument("--eval-data", metavar="DATA", help="held-out ones, for eval_loss")
        add_settings(command)
    command = add_command("serve", "serve a model over OpenAI's and Anthropic's APIs, and record or train on sessions")
    command.set_defaults(run=run_serve)
    add_serve_arguments(command)
    add_settings(command)
    command = add_command("export", "write a run's episodes to one file")
    command.set_defaults(run=_export)
    command.add_argument("folder", metavar="DIR", type=Path)
    command.add_argument("file", metavar="FILE", type=Path, help="a new .jsonl or .parquet file")
    command = add_command("view", "read the curves and episodes of finished or live runs in a browser")
    command.set_defaults(run=_view)
    command.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="a run's folder, or a folder of runs")
    command.add_argument("--port", type=int, help="0 picks a free one (8700, or a free one if that is taken)")
    command.add_argument("--host", help="any but a loopback address needs AGENTRL_API_KEY (127.0.0.1)")
    command.add_argument("--tokenizer", type=Path, metavar="PATH", help="a tokenizer.json, if the model is elsewhere")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        arguments.pop("run")(**arguments)
    except AgentRLError as error:
        print(f"agentrl: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("agentrl: stopped" + "; the same command resumes" * ("out" in arguments), file=sys.stderr)
        return 143 if isinstance(interrupt, Terminated) else 130
    return 0
