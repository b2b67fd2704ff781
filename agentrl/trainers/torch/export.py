"""A trained model on its way out: to engines, and into a folder. With ranks, all of them take part in each call."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.adapters import weight_adapted_by
from agentrl.models.checkpoint import PublishedCheckpoint, write_checkpoint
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

    def changed(self) -> dict[str, Tensor]:
        return self._on_model(TrainedModel.changed)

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
        return self._for_engine(self._blocks())

    def changed(self) -> dict[str, Tensor]:
        if self.lora is None:
            return self.tensors()
        factors = {name: self._working(parameter) for name, parameter in self._factors().items()}
        return self._for_engine([self.lora.scaled(factors)])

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
        factors = self._exact(self._factors())
        if self.sharding.rank == 0:
            self.lora.save_adapter(folder, factors)

    def save_model(self, folder: Path) -> None:
        """Save what was trained in float32: the compute type would erase most of what small updates have added.

        Everything else is copied from the published files. Only a layer and one file are in memory at a time.
        """
        blocks = map(self._exact, self._by_layer(self.model.state_dict(keep_vars=True)))
        try:
            if self.sharding.rank == 0:
                write_checkpoint(folder, self._as_published(blocks))
                # Loading follows the config's type. The policy that sampled and was evaluated is the rounded one,
                # and its masters can act quite differently. Adapters were never rounded into their base.
                _save_configs(self.model, folder, torch.float32 if self.lora else self.dtype)
        finally:
            deque(blocks, maxlen=0)  # every rank gathers every block

    def _for_engine(self, blocks: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
        device = "cpu" if self.sharding.in_actors else self.sharding.device
        return {name: t.to(device) for block in blocks for name, t in block.items() if self.sharding.rank == 0}

    def _as_published(self, blocks: Iterator[dict[str, Tensor]]) -> NamedTensors:
        published = PublishedCheckpoint(self.model)
        trained = {name for name, p in self.model.named_parameters(remove_duplicate=False) if p in self.masters}
        trained.update(filter(None, map(weight_adapted_by, self._factors())))
        for block in blocks:
            tensors = self.lora.merged(block) if self.lora else block
            yield from published.renamed(tensors, changed=trained)
        yield from published.not_loaded()

    def _factors(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.model.named_parameters() if weight_adapted_by(name)}

    def _blocks(self) -> Iterator[dict[str, Tensor]]:
        """A layer at a time, with adapters merged."""
        for block in self._by_layer(dict(self.model.named_parameters())):
            tensors = {name: self._working(parameter) for name, parameter in block.items()}
            yield self.lora.merged(tensors) if self.lora else tensors

    def _by_layer(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        layer_of: dict[Tensor, int] = {}
        with suppress(ConfigError):  # such a model is one block
            layer_of = {p: at for at, layer in enumerate(decoder_layers(self.model)) for p in layer.parameters()}
        blocks: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            blocks[layer_of.get(tensor, -1)][name] = tensor
        return list(blocks.values())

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


def _save_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
    # `save_pretrained` refuses generation configs that load well, such as a temperature without `do_sample`.
    model.generation_config.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(folder)
