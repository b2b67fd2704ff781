"""Counting the bytes of live tensors. On the meta device that gives a real model's memory in seconds."""

import weakref

import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from agentrl.models.attention import register_tree_attention
from agentrl.models.layer_kinds import attention_windows
from agentrl.models.policy import Policy


class PeakMemory(TorchDispatchMode):
    """Within the block, `now` and `peak` count the storages that operations have made and that are still alive."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0
        self._sizes = {}
        self._shapes = {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = self._run(operation, arguments, options or {})
        if not operation.is_view:
            given = {id(storage) for storage in _storages((arguments, options))}
            for storage in _storages(result):
                if id(storage) not in given and id(storage) not in self._sizes:
                    self._sizes[id(storage)] = storage.nbytes()
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
            self.peak = max(self.peak, self.now)
        return result

    def _run(self, operation, arguments, options):
        """Meta kernels are slow Python, so the shape of a result is worked out once for each kind of call."""
        if operation.is_view or not (arguments and isinstance(arguments[0], torch.Tensor) and arguments[0].is_meta):
            return operation(*arguments, **options)
        call = operation, repr(tree_map_only(torch.Tensor, _layout, (arguments, options)))
        if call not in self._shapes:
            result = operation(*arguments, **options)
            if result is arguments[0]:
                self._shapes[call] = None
            elif isinstance(result, torch.Tensor) and id(result.untyped_storage()) not in map(id, _storages(arguments)):
                self._shapes[call] = _layout(result)
            return result
        if self._shapes[call] is None:
            return arguments[0]
        shape, stride, dtype, device = self._shapes[call]
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)

    def _free(self, key):
        self.now -= self._sizes.pop(key)


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _storages(nested):
    return [each.untyped_storage() for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


def meta_policy(config):
    """An attention-only model in bfloat16, set up as `Policy.adopt` would, whose proofs need values."""
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    policy = Policy(model, train_vision=False)
    policy.windows = attention_windows(model)
    policy.large_scores = dict.fromkeys(range(config.num_hidden_layers), False)
    policy.logit_scale = 1.0
    model.config._attn_implementation = register_tree_attention()
    return policy
