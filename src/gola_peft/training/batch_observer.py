"""BatchShapeObserver: the size and precision of the training batch, which replay follows."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..utils.internals.torch_internals import tree_leaves


class BatchShape(NamedTuple):
    """One optimizer step's training data. Sizes are in elements of the observed layer's input.

    Args:
        total_size: The sum over all accumulated micro-batches.
        micro_batch_size: The largest of them.
        autocast_dtype: The autocast dtype of the latest forward pass, or None.
    """

    total_size: float
    micro_batch_size: float
    autocast_dtype: torch.dtype | None


class BatchShapeObserver:
    """Sums the inputs of one adapted layer over the forward passes that are backpropagated.

    That layer's hook sees nothing in a compiled model, or where a fused kernel reads the weights without calling the
    layer. So a second hook estimates the latest micro-batch from outside the model's blocks: at the input embeddings,
    or else at the model's own input.

    Args:
        sample_size: The size of a typical sample at `layer`, for a model without input embeddings.
    """

    def __init__(self, model: Any, layer: nn.Module, sample_size: float) -> None:
        self.layer = cast(LoraLayer, layer)
        is_embedding = isinstance(self.layer.get_base_layer(), nn.Embedding)  # whose input is one id per token
        self._elements_per_token = 1 if is_embedding else cast(int, layer.in_features)
        self._sample_size = sample_size
        self._micro_batch_sizes: list[int] = []
        self._estimated_size: float = 0
        self._autocast_dtype: torch.dtype | None = None
        self._handles = [layer.register_forward_hook(self._record_layer_input, with_kwargs=True)]
        embeddings = None
        with suppress(AttributeError, NotImplementedError):
            embeddings = model.get_input_embeddings()
        if isinstance(embeddings, nn.Module):
            self._handles.append(embeddings.register_forward_hook(self._record_embeddings))
        else:
            self._handles.append(model.register_forward_pre_hook(self._record_model_input, with_kwargs=True))

    def get_batch_shape(self, backward_pass_count: int) -> BatchShape:
        """Return what was observed since `clear_batches`."""
        sizes = [*map(float, self._micro_batch_sizes)] or [self._estimated_size] * max(1, backward_pass_count)
        return BatchShape(sum(sizes), max(sizes), self._autocast_dtype)

    def clear_batches(self) -> None:
        self._micro_batch_sizes.clear()

    def list_paused_attributes(self) -> list[tuple[Any, str, Any]]:
        """Return entries for `override_attributes` that discard whatever is observed within it."""
        return [(self, "_micro_batch_sizes", []), (self, "_estimated_size", 0), (self, "_autocast_dtype", None)]

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _record_layer_input(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        # A compiled graph may not set attributes within a checkpointed block.
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        x, y = _find_tensor((args, kwargs)), _find_tensor(output)
        if x is not None and y is not None and y.requires_grad:
            self._record_autocast(x)
            # The recomputation of a checkpointed block calls this hook too, but only one output is backpropagated.
            y.register_hook(partial(_append_size, self._micro_batch_sizes, x.numel()))

    def _record_embeddings(self, embeddings: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if torch.is_grad_enabled() and isinstance(output, Tensor) and output.ndim == 3:
            self._estimated_size = output.shape[0] * output.shape[1] * self._elements_per_token
            self._record_autocast(output)

    def _record_model_input(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled() and (x := _find_tensor((args, kwargs))) is not None:
            self._estimated_size = x.shape[0] * self._sample_size
            self._record_autocast(x)

    def _record_autocast(self, tensor: Tensor) -> None:
        device_type = tensor.device.type
        self._autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _find_tensor(value: Any) -> Tensor | None:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf
    return None


def _append_size(sizes: list[int], size: int, gradient: Tensor) -> None:
    sizes.append(size)
