"""What GET /metrics reports, in Prometheus's form."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "agentrl", "registry": self.registry}
        self.calls = Counter("calls", "Model calls that were answered.", **own)
        self.errors = Counter("errors", "Requests that failed or were refused.", ["status"], **own)
        self.tokens = Counter("tokens", "Tokens of answered calls.", ["kind"], **own)
        self.seconds = Histogram("call_seconds", "From a call to its last token.", **own)
        self.queue = Gauge("queue", "Replies that are being sampled or wait for it.", **own)
        self.open_sessions = Gauge("open_sessions", "Sessions that have not ended.", **own)
        self.sessions = Counter("sessions", "Sessions that were stored.", ["stop_reason"], **own)
