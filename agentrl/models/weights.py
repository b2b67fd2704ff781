"""A trainer's weights on their way to an engine."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import Size, Tensor

from agentrl.errors import ConfigError, EngineError
from agentrl.private_apis.transformers import as_in_checkpoint

T = TypeVar("T")
NamedTensors = Iterator[tuple[str, Tensor]]


class Weights(Mapping[str, Tensor]):
    """An engine takes them in one of four forms. Each call blocks, and may wait for other processes."""

    @abstractmethod
    def tensors(self) -> Mapping[str, Tensor]:
        """Bring them all into this process, under the model's parameter names. Reading this mapping does so too."""

    @abstractmethod
    def send(self, receiver: Callable[[NamedTensors], T]) -> T:
        """Run `receiver` where the weights are, on each name and tensor as the model's checkpoint has them."""

    def changed(self) -> Mapping[str, Tensor]:
        """Like `tensors`, but under LoRA only the adapter's factors. Whoever has the base model needs no more."""
        return self.tensors()

    def save_adapter(self, folder: Path) -> None:
        """Write only the LoRA adapter."""
        raise ConfigError("this backend gives no adapter: use --weight-transfer disk")

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        return self.tensors()

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class PlainWeights(Weights):
    """The mapping that a user's backend gives."""

    def __init__(self, tensors: Mapping[str, Tensor], skeleton: Callable[[], Any]) -> None:
        """`skeleton` gives the model without its weights, for their names and shapes."""
        self._given = tensors
        self._skeleton = skeleton

    def tensors(self) -> Mapping[str, Tensor]:
        return self._given

    def send(self, receiver: Callable[[NamedTensors], T]) -> T:
        skeleton = self._skeleton()
        shapes = {name: parameter.shape for name, parameter in skeleton.named_parameters()}
        check_shapes(self, shapes)  # vLLM would only log a warning
        wanted = {name: self[name] for name in shapes}
        return receiver(iter(as_in_checkpoint(skeleton, wanted).items()))


def check_shapes(weights: Mapping[str, Tensor], shapes: Mapping[str, Size]) -> None:
    for name, shape in shapes.items():
        if name not in weights:
            raise EngineError(f"the new weights have no tensor {name!r}")
        if weights[name].shape != shape:
            raise EngineError(f"the new {name!r} has shape {list(weights[name].shape)}, not {list(shape)}")
