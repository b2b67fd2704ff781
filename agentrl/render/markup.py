"""Templates in which every value is text, unless another template made it."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from agentrl.terminal import printable


def number(value: Any) -> str:
    """Four significant digits, or all of a whole number's."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0:.4g}"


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
    templates.filters["number"] = number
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
