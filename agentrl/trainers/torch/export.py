"""A trained model on its way out: to engines, and into a folder. With ranks, all of them take part in each call."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from agentrl.errors import ConfigError
from agentrl.settings import Settings
from agentrl.trainers.torch.layers import decoder_layers
from agentrl.trainers.torch.lora import Lora
from agentrl.trainers.torch.offload import Offload
from agentrl.trainers.torch.sharding import Sharding

Receiver = Callable[[Iterator[tuple[str, Tensor]]], Any]


class Weights(Mapping[str, Tensor]):
    """Reading it as a mapping brings the whole model into this process. `send` and `save_adapter` do not."""

    def __init__(self, source: Callable[..., Any], *, has_adapter: bool) -> None:
        """`source(method, *args)` calls a `TrainedModel`, wherever that is."""
        self._source, self.has_adapter = source, has_adapter

    @classmethod
    def of(cls, source: Callable[..., Any], settings: Settings) -> Self:
        weights = cls(source, has_adapter=bool(settings.lora_rank))
        if settings.engine == "embedded":  # it will read them all, and this thread is the one to wait for that
            len(weights)
        return weights

    def send(self, receiver: Receiver) -> Any:
        """Runs `receiver` where the weights are, on each name and tensor as the model's checkpoint has them."""
        result, error = self._source("send", receiver)
        if error:
            raise error
        return result

    def save_adapter(self, folder: Path) -> None:
        self._source("save_adapter", folder.absolute())

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self._source("tensors")

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    model: Any
    dtype: torch.dtype
    masters: Mapping[Tensor, Tensor]
    """By parameter."""
    lora: Lora | None
    sharding: Sharding
    offload: Offload

    def __call__(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args)

    def tensors(self) -> dict[str, Tensor]:
        """In the compute type. Those that will go to another process are on the host."""
        device = "cpu" if self.sharding.in_actors else self.sharding.device
        return {name: t.to(device) for block in self._blocks() for name, t in block.items() if self.sharding.rank == 0}

    def send(self, receiver: Receiver) -> tuple[Any, Exception | None]:
        """The receiver's error is returned: the ranks are still in step, so it is no reason to end them."""
        result, failure, gathered = None, None, False

        def stored() -> Iterator[tuple[str, Tensor]]:
            nonlocal gathered
            for block in self._blocks():
                yield from revert_weight_conversion(self.model, block).items()
            gathered = True

        tensors = stored()
        try:  # through `chain`, so that the receiver cannot close the generator
            result = receiver(chain(tensors)) if self.sharding.rank == 0 else None
        except Exception as error:
            failure = error
        deque(tensors, maxlen=0)  # every rank gathers every block, however many the receiver took
        if not gathered:
            raise failure or RuntimeError("the receiver stopped the gathering of the weights")
        return result, failure

    def save_adapter(self, folder: Path) -> None:
        assert self.lora
        state = self._exact({name: p for name, p in self.model.named_parameters() if ".lora_" in name})
        if self.sharding.rank == 0:
            self.lora.save_adapter(folder, state)

    def save_model(self, folder: Path) -> None:
        """In float32: rounding to the compute type would erase most of what small updates have added."""
        model, state = self.model, self._exact(self.model.state_dict(keep_vars=True))
        if self.sharding.rank:
            return
        # `save_pretrained` refuses generation configs that load well, such as a temperature without `do_sample`.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(folder, state_dict=self.lora.merged(state) if self.lora else state)
        finally:
            model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
        config = copy.deepcopy(model.config)
        config.dtype = torch.float32
        config.save_pretrained(folder)

    def _blocks(self) -> Iterator[dict[str, Tensor]]:
        """A layer at a time, with adapters merged."""
        layer_of = {}
        with suppress(ConfigError):  # such a model is one block
            layer_of = {p: at for at, layer in enumerate(decoder_layers(self.model)) for p in layer.parameters()}
        blocks: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self.model.named_parameters():
            blocks[layer_of.get(parameter, -1)][name] = parameter
        for block in blocks.values():
            tensors = {name: self._working(parameter) for name, parameter in block.items()}
            yield self.lora.merged(tensors) if self.lora else tensors

    def _working(self, parameter: Tensor) -> Tensor:
        dtype = self.dtype if self.sharding.is_sharded(parameter) else parameter.dtype
        part = self.offload.readable(self.sharding.part(parameter))
        return self.sharding.whole(parameter, part.to(self.sharding.device, dtype))

    def _exact(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The masters, in the first rank's host memory. Tied weights stay one tensor."""
        found = {}
        for tensor in dict.fromkeys(tensors.values()):
            part = self.offload.readable(self.masters.get(tensor, self.sharding.part(tensor)))
            if self.sharding.is_sharded(tensor):
                part = self.sharding.whole(tensor, part.to(self.sharding.device))
            if self.sharding.rank == 0:
                found[tensor] = part.cpu()
        return {name: found[tensor] for name, tensor in tensors.items() if tensor in found}
