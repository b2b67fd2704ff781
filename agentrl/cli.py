"""The `agentrl` command. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import contextlib
import gc
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentrl.concurrency import Abandoned, Terminated, run_blocking
from agentrl.config import value_type
from agentrl.errors import AgentRLError, ConfigError
from agentrl.server.limits import Limits
from agentrl.settings import Settings
from agentrl.terminal import printable

if TYPE_CHECKING:
    from agentrl.recipe import Recipe


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Keep the garbage collector off what the block imports. Each of its passes over torch takes a quarter second."""
    if "torch" in sys.modules or not gc.isenabled():  # a program that calls `main` keeps its collector as it is
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _train(recipe: "Recipe", out: str, overrides: dict[str, Any]) -> None:
    with _importing():
        from agentrl.commands.train import train

    train(recipe, out, **overrides)


def _rollout(recipe: "Recipe", out: str, overrides: dict[str, Any]) -> None:
    with _importing():
        from agentrl.commands.rollout import roll_out

    print(json.dumps(run_blocking(roll_out(recipe.override(**overrides), out))))


def _eval(recipe: "Recipe", out: str | None, overrides: dict[str, Any]) -> None:
    with _importing():
        from agentrl.commands.rollout import evaluate

    print(json.dumps(evaluate(recipe, out, **overrides)))


def _rescore(recipe: "Recipe", out: str, overrides: dict[str, Any]) -> None:
    with _importing():
        from agentrl.commands.rescore import rescore

    metrics = rescore(recipe, out=out, **overrides)
    del metrics["rank_changes"]  # they are in a file, and the first have been shown
    print(json.dumps(metrics))


def _check(recipe: "Recipe", out: None, overrides: dict[str, Any]) -> None:
    with _importing():
        from agentrl.commands.check import check

    run_blocking(check(recipe.override(**overrides)))


def _plan(recipe: "Recipe", out: None, overrides: dict[str, Any]) -> None:
    with _importing():
        from agentrl.commands.plan import show_plan

    hardware = {name: overrides.pop(name, None) for name in ("gpus", "gpu_gb")}
    show_plan(recipe.override(**overrides), **hardware)


RECIPE_COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "train": (_train, "train a recipe; the same command on the same folder resumes"),
    "rollout": (_rollout, "store group-size episodes of each task, without training"),
    "eval": (_eval, "print the metrics of a pass over the held-out tasks"),
    "check": (_check, "sample a few groups, and check the template, tasks, signal and engine"),
    "plan": (_plan, "show the layout and each GPU's peak memory, from the model's config alone"),
}


def _run_recipe(run: Callable[..., None], recipe: str, out: str | None = None, **overrides: Any) -> None:
    from agentrl.recipe import Recipe

    run(Recipe.load(recipe), out, overrides)


def _serve(out: str, recipe: str | None = None, **options: Any) -> None:
    if recipe is None and "model" not in options:
        raise ConfigError("serve needs a RECIPE or --model")
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        # Each client takes a file descriptor, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    with _importing():
        from agentrl.commands.serve import serve
    from agentrl.recipe import Recipe

    serve(Recipe.load(recipe) if recipe else options["model"], out, **options)


def _export(folder: Path, file: Path) -> None:
    from agentrl.runs.folder import RunFolder
    from agentrl.store import export_episodes

    print(f"wrote {export_episodes(RunFolder.open(folder).store, file)} episodes to {file}")


def _view(**options: Any) -> None:
    from agentrl.viewer.app import view

    run_blocking(view(**options))


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="a bundled recipe or a .py file")
    parser.add_argument("--model", help="a hub name, a folder, a run or a checkpoint; needed if there is no recipe")
    parser.add_argument("--out", metavar="DIR", required=True, help="where finished sessions are stored")
    parser.add_argument("--port", type=int, help="0 picks a free one (8000)")
    parser.add_argument("--host", help="any but a loopback address needs an API key (127.0.0.1)")
    parser.add_argument("--api-key", help="better given as AGENTRL_API_KEY, which other users cannot see")
    parser.add_argument("--train", action="store_true", help="learn from the sessions that clients finish")
    _add_flags(parser.add_argument_group("limits"), Limits.declared())


def _add_flags(group: Any, specs: Sequence[Field[Any]]) -> None:
    for spec in specs:
        flag = f"--{spec.name.replace('_', '-')}"
        text = spec.metadata["about"] if spec.default is None else f"{spec.metadata['about']} ({spec.default})"
        if (kind := value_type(spec)) is bool:
            group.add_argument(flag, help=text, action=argparse.BooleanOptionalAction)
        else:
            group.add_argument(
                flag, help=text, type=kind, metavar="|".join(spec.metadata["choices"]) or kind.__name__.upper()
            )


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """List the settings part by part, from the loop to the engine, with each part's main ones first."""
    configs = [config for part in reversed(Settings.__bases__) for config in part.__mro__]
    order = [name for config in configs for name in inspect.get_annotations(config)]
    group = parser.add_argument_group("settings", "Each overrides the recipe, which overrides the default shown.")
    _add_flags(group, sorted(Settings.declared(), key=lambda spec: order.index(spec.name)))


def _add_rescore_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a bundled recipe or a .py file, for its reward")
    parser.add_argument("folder", metavar="DIR", help="the run that has the episodes; it stays as it is")
    parser.add_argument("--out", metavar="NEW", required=True, help="the folder for the scored copies")
    parser.add_argument(
        "--env-reward",
        action=argparse.BooleanOptionalAction,
        help="count what the env or agent gave; by default if the recipe has an env, or an agent of its own",
    )
    read = ("reward_model", "reference_column", "device", "dtype", "retries", "episodes_at_once")
    _add_flags(parser.add_argument_group("settings"), [spec for spec in Settings.declared() if spec.name in read])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agentrl", description="Train tool-using agents with reinforcement learning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, about: str) -> argparse.ArgumentParser:
        usage = "%(prog)s RECIPE --out DIR [options]" if name in ("train", "rollout") else "%(prog)s RECIPE [options]"
        return commands.add_parser(
            name,
            help=about,
            description=about,
            usage=usage if name in RECIPE_COMMANDS else None,
            argument_default=argparse.SUPPRESS,
        )

    for name, (run, about) in RECIPE_COMMANDS.items():
        command = add_command(name, about)
        command.set_defaults(run=partial(_run_recipe, run))
        command.add_argument(
            "recipe", metavar="RECIPE", help="calculator, maze, shell, vision, or a .py file with `recipe`"
        )
        if name == "plan":
            command.add_argument("--gpus", type=int, metavar="N", help="how many; by default those of this machine")
            command.add_argument("--gpu-gb", type=float, metavar="G", help="the memory of each")
        elif name != "check":
            command.add_argument("--out", metavar="DIR", required=name != "eval", help="the run's folder")
        command.add_argument("--model", help="a hub name, a model's folder, a run or a checkpoint")
        command.add_argument("--tasks", help="a file, folder or glob, or a hub data set as NAME[:CONFIG[:SPLIT]]")
        command.add_argument("--eval-tasks", metavar="TASKS", help="held-out tasks, given in the same way")
        if name in ("train", "check", "plan"):
            command.add_argument("--data", help="conversations or texts to imitate: as for tasks, or a run folder")
            command.add_argument("--eval-data", metavar="DATA", help="held-out ones, for eval_loss")
        _add_settings(command)
    command = add_command("serve", "serve a model over OpenAI's and Anthropic's APIs, and record or train on sessions")
    command.set_defaults(run=_serve)
    _add_serve_arguments(command)
    _add_settings(command)
    command = add_command("rescore", "score a run's episodes with another reward, and show which ranks change")
    command.set_defaults(run=partial(_run_recipe, _rescore))
    _add_rescore_arguments(command)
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
        advice = "; the same command resumes" if "out" in arguments else ""
        print(f"agentrl: stopped{advice}", file=sys.stderr, flush=True)
        if isinstance(interrupt, Abandoned):
            sys.stdout.flush()
            os._exit(130)  # an orderly exit would wait for the work's threads, or abort if one is inside torch
        return 143 if isinstance(interrupt, Terminated) else 130
    return 0
