"""A trained model on its way out: to engines, and into a folder. With ranks, all of them take part in each call."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig

from agentrl.errors import ConfigError
from agentrl.models.pretrained import decoder_layers
from agentrl.models.weights import NamedTensors, Weights
from agentrl.private_apis.transformers import as_in_checkpoint
from agentrl.trainers.torch.lora import Lora
from agentrl.trainers.torch.offload import Offload
from agentrl.trainers.torch.sharding import Sharding

T = TypeVar("T")


class TorchWeights(Weights):
    def __init__(self, on_model: Callable[[Callable[["TrainedModel"], Any]], Any]) -> None:
        """`on_model(job)` runs a job on the `TrainedModel`, wherever that is."""
        self._on_model = on_model

    def tensors(self) -> dict[str, Tensor]:
        return self._on_model(TrainedModel.tensors)

    def send(self, receiver: Callable[[NamedTensors], T]) -> T:
        result, error = self._on_model(partial(TrainedModel.send, receiver=receiver))
        if error:
            raise error
        return result

    def save_adapter(self, folder: Path) -> None:
        self._on_model(partial(TrainedModel.save_adapter, folder=folder.absolute()))


@dataclass(frozen=True)
class TrainedModel:
    model: Any
    dtype: torch.dtype
    masters: Mapping[Tensor, Tensor]
    """By parameter."""
    lora: Lora | None
    sharding: Sharding
    offload: Offload

    def tensors(self) -> dict[str, Tensor]:
        """All tensors, in the compute type. Those that will go to another process are on the host."""
        device = "cpu" if self.sharding.in_actors else self.sharding.device
        return {name: t.to(device) for block in self._blocks() for name, t in block.items() if self.sharding.rank == 0}

    def send(self, receiver: Callable[[NamedTensors], Any]) -> tuple[Any, Exception | None]:
        """Run `receiver` on the first rank. Its error is returned, not raised, since the ranks are still in step."""
        result = None
        failure = None
        gathered = False

        def stored() -> NamedTensors:
            nonlocal gathered
            for block in self._blocks():
                yield from as_in_checkpoint(self.model, block).items()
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
        """Save in float32: rounding to the compute type would erase most of what small updates have added."""
        model = self.model
        state = self._exact(model.state_dict(keep_vars=True))
        if self.sharding.rank:
            return
        # `save_pretrained` refuses generation configs that load well, such as a temperature without `do_sample`.
        generation = model.generation_config
        model.generation_config = GenerationConfig()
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
