"""What a server accepts from its clients."""

from dataclasses import dataclass

from agentrl.config import Config, setting

MAX_NESTING = 64
MAX_VALUES = 200_000
"""In one body. Validation takes a kilobyte for each that is wrong."""
MAX_CHOICES = 128
MAX_CALLS_PER_SESSION = 10_000
REMEMBERED_BYTES = 256 * 2**20
"""For `previous_response_id`: in one session, and in plain /v1."""


@dataclass(frozen=True, kw_only=True)
class Limits(Config):
    max_body_mb: float = setting(32.0, "larger requests get 413", above=0)
    max_sessions: int = setting(10_000, "open sessions; one more gets 429", above=0)
    max_queue: int = setting(4096, "replies that are being sampled or wait for it; one more gets 429", above=0)
    session_timeout: float = setting(3600.0, "idle seconds until a session expires", above=0)
    group_timeout: float = setting(60.0, "idle seconds until a group with no open session is trained as it is", above=0)
    straggler_timeout: float = setting(300.0, "idle seconds until a step goes on without a session", above=0)
    allow_image_urls: bool = setting(False, "fetch the http(s) images that clients name")
    allow_image_paths: bool = setting(False, "read the image files that clients name")
