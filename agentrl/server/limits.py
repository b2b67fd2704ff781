"""What a server accepts from its clients."""

from dataclasses import dataclass, field, fields
from typing import Any

from agentrl.errors import ConfigError

MAX_NESTING = 64
MAX_VALUES = 200_000
"""In one body. Validation takes a kilobyte for each that is wrong."""
MAX_CHOICES = 128
MAX_CALLS_PER_SESSION = 10_000
MAX_CHARACTERS_PER_TOKEN = 32
"""Text longer than this many characters for each token of the context is refused without being tokenized."""
REMEMBERED_BYTES = 256 * 2**20
"""For `previous_response_id`: in one session, and in plain /v1."""


def _limit(default: float, about: str) -> Any:
    return field(default=default, metadata={"about": about})


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_mb: float = _limit(32.0, "larger requests get 413")
    max_sessions: int = _limit(10_000, "open sessions; one more gets 429")
    max_queue: int = _limit(4096, "replies that are being sampled or wait for it; one more gets 429")
    session_timeout: float = _limit(3600.0, "idle seconds until a session expires")
    group_timeout: float = _limit(60.0, "idle seconds until a group with no open session is trained as it is")
    allow_image_urls: bool = _limit(False, "fetch the http(s) images that clients name")
    allow_image_paths: bool = _limit(False, "read the image files that clients name")

    def __post_init__(self) -> None:
        for spec in fields(self):
            if spec.type is not bool and not getattr(self, spec.name) > 0:
                raise ConfigError(f"{spec.name} must be above 0, not {getattr(self, spec.name)}")
