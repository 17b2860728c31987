"""A batch of a model's keyword inputs, stored on the CPU."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ..utils.internals.torch_internals import tree_map_only
from ..utils.modules import get_float_dtype, get_input_device


@dataclass
class InputBatch:
    """Keyword inputs for one forward pass.

    Args:
        inputs: The model's keyword arguments.
        sample_count: The size of the batch axis. It is 1 for a batch whose samples cannot be run separately.
        dtype: The model's dtype when the inputs were read. If the model is cast later, so are the inputs.
        loss_mask: Shape (sample_count, position_count). True at the positions to distil. None selects all.
        is_synthetic: Whether the model generated these samples.
    """

    inputs: dict[str, Any]
    sample_count: int
    dtype: torch.dtype
    loss_mask: Tensor | None = None
    is_synthetic: bool = False

    def select_samples(self, indices: Tensor) -> "InputBatch":
        def select_tensor(tensor: Tensor) -> Tensor:
            has_batch_axis = self.sample_count > 1 and tensor.shape[:1] == (self.sample_count,)
            return tensor[indices] if has_batch_axis else tensor

        inputs, loss_mask = tree_map_only(Tensor, select_tensor, (self.inputs, self.loss_mask))
        return replace(self, inputs=inputs, sample_count=len(indices), loss_mask=loss_mask)


def run_model(model: nn.Module, batch: InputBatch) -> Any:
    """Call `model` on the batch, on the model's device and in its dtype."""
    inputs, model_dtype = batch.inputs, get_float_dtype(model)

    def cast_input(tensor: Tensor) -> Tensor:
        # One-dimensional tensors, such as diffusion timesteps, would be rounded by a 16-bit dtype.
        return tensor.to(model_dtype) if tensor.dtype == batch.dtype and tensor.ndim > 1 else tensor

    if model_dtype != batch.dtype:
        inputs = tree_map_only(Tensor, cast_input, inputs)
    return model(**send_to_device(inputs, get_input_device(model), non_blocking=True))
