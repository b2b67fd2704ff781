"""Templates in which every value is text, unless another template made it."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from agentrl.terminal import printable

SHADES = 5
"""Colours are classes, since the viewer's pages may hold no inline style."""


def number(value: Any) -> str:
    """Four significant digits, or all of a whole number's."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0:.4g}"


def shade(fraction: float) -> int:
    return round(min(fraction, 1) * SHADES) if fraction > 0 else 0


def tint(value: float | None, largest: float | None) -> str:
    """The classes that colour a value green above 0 and red below, the stronger the nearer it is to `largest`."""
    return "" if value is None else f"{'up' if value > 0 else 'down'} a{shade(abs(value) / (largest or 1))}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _marked(text: str, searched: re.Pattern[str] | None) -> str:
    """A text with what was searched for marked. The pattern is one group."""
    if not searched:
        return text
    parts = map(printable, searched.split(text))
    return Markup().join(
        Markup("<mark data-found>{}</mark>").format(part) if at % 2 else part for at, part in enumerate(parts)
    )


def _visible(value: Any) -> Any:
    """A lone surrogate cannot be sent, and a direction override would make text read as something else."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def environment(package: str, folder: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(package, folder),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, tint=tint, counted=counted, marked=_marked)
    return templates


_TEMPLATES = environment("agentrl.render", "templates")


def macros(name: str) -> Any:
    return _TEMPLATES.get_template(name).module


@cache
def stylesheet() -> str:
    """It styles only what is inside `.agentrl`, and mixes its greys from the text's colour, so it suits any theme."""
    return (files("agentrl.render") / "style.css").read_text(encoding="utf-8")


def standalone(*fragments: str) -> str:
    """What `_repr_html_` returns. The other classes keep a notebook from typesetting text between dollar signs."""
    page = Markup('<div class="agentrl tex2jax_ignore mathjax_ignore"><style>{}</style>{}</div>')
    return str(page.format(Markup(stylesheet()), Markup().join(map(_visible, fragments))))
