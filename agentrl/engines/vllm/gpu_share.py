"""The share of each GPU's memory that a vLLM server takes. Its command line and the plan must agree on it."""

import re

SHARE_FLAG = "--gpu-memory-utilization"
DEFAULT_SHARE = 0.9
"""vLLM's own."""
COLOCATED_SHARE = 0.8
"""An offloaded trainer keeps its CUDA context, and gathers a layer at a time to send it."""


def given_share(vllm_args: str | None) -> float | None:
    """The share that the user's flags give. The last one counts."""
    shares = re.findall(rf"{SHARE_FLAG}[= ]+(\d*\.?\d+)", (vllm_args or "").replace("_", "-"))
    return float(shares[-1]) if shares else None


def taken_share(vllm_args: str | None, *, colocated: bool) -> float:
    return given_share(vllm_args) or (COLOCATED_SHARE if colocated else DEFAULT_SHARE)
