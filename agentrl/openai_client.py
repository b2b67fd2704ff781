"""Pointing the openai client at any host. Left to itself, it sends every host what the environment holds for OpenAI."""

import os
from typing import Any
from urllib.parse import urlsplit

from agentrl.errors import import_extra


def is_openai(url: str) -> bool:
    parts = urlsplit(url)
    return (parts.scheme, parts.netloc) == ("https", "api.openai.com")


def client_options(url: str, key: str | None) -> dict[str, Any]:
    """Options for `OpenAI` or `AsyncOpenAI`. The key is the one given, and never the environment's."""
    omit = import_extra("openai", "openai").Omit()
    key = key or "none"
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    ambient = [] if is_openai(url) else ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom)]
    headers = {name: omit for name in ambient if name.lower() != "authorization"} | {"Authorization": f"Bearer {key}"}
    return {"base_url": url, "api_key": key, "default_headers": headers}
