"""Makes vLLM on a CPU pack a mixture's experts again when it reloads them. Only vLLM's workers import this.

vLLM 0.32 packs experts for its CPU kernel only while it sets that kernel up, and then reads reloaded weights as if they
were packed. So each reload is made to set the kernel up afresh.
"""

from typing import Any

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_process_weights = UnquantizedFusedMoEMethod.process_weights_after_loading


def _process_as_if_new(method: Any, layer: Any) -> None:
    method.moe_kernel = None
    _process_weights(method, layer)


UnquantizedFusedMoEMethod.process_weights_after_loading = _process_as_if_new


class Repacking:
    """Naming this as the workers' extension makes them import the module."""
