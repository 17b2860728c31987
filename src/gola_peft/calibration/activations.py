"""Run the calibration samples, and sketch each adapted layer's inputs, for gradient projection."""

import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers.pytorch_utils import Conv1D

from ..distillation.inputs import InputBatch, run_model
from ..ops.batching import disable_autocast
from ..ops.sketch import Sketch
from ..utils.internals.torch_internals import get_conv_padding
from .forward_options import keep_last_logits
from .padding import PaddingTracker


def sketch_layer_inputs(
    model: nn.Module,
    layers: list[nn.Module],
    batches: list[InputBatch],
    max_direction_count: int,
    generator: torch.Generator,
) -> dict[nn.Module, Sketch]:
    """Return a sketch of the inputs of each layer that the batches reach.

    Each input is normalised to unit length, so that a few large activations do not dominate. Layers with the same
    input, such as q, k and v, share one sketch.
    """
    recorder = _InputRecorder(model, max_direction_count, generator)
    with ExitStack() as hooks:
        hooks.enter_context(recorder.padding.track_forward_passes())
        for layer in filter(has_plain_input, layers):
            hooks.enter_context(layer.register_forward_pre_hook(recorder.record_input, with_kwargs=True))
        hooks.enter_context(keep_last_logits(recorder.padding.transformers_model))
        for batch in tqdm(batches, "Calibrating", delay=2, leave=False):
            recorder.padding.begin_batch(batch)
            run_model(model, batch)
    return {layer: sketch for layer, sketch in recorder.sketches.items() if sketch.row_count}


def has_plain_input(layer: Any) -> bool:
    """Return whether the layer's first argument is what its A multiplies. Fused experts route theirs first."""
    base_layer = layer.get_base_layer()
    if getattr(layer, "parameter_name", "weight") != "weight" or getattr(layer, "num_experts", 1) > 1:
        return False
    return isinstance(base_layer, Conv1D | nn.Conv2d) or hasattr(base_layer, "in_features")


class _CachedInput(NamedTuple):
    get_tensor: weakref.ref[Tensor]
    sketch: Sketch


class _InputRecorder:
    def __init__(self, model: nn.Module, max_direction_count: int, generator: torch.Generator) -> None:
        self.max_direction_count, self.generator, self.padding = max_direction_count, generator, PaddingTracker(model)
        self.sketches: dict[nn.Module, Sketch] = {}
        self.cached_input: _CachedInput | None = None

    def record_input(self, layer: Any, args: Any, kwargs: Any) -> None:
        x, base_layer = args[0] if args else kwargs["x"], layer.get_base_layer()
        is_convolution = isinstance(base_layer, nn.Conv2d)
        cached = None if is_convolution else self.cached_input
        if cached is not None and cached.get_tensor() is x and self.sketches.get(layer) in (None, cached.sketch):
            self.sketches[layer] = cached.sketch
            return
        with disable_autocast(x):
            rows = F.normalize(self._flatten_input(x, base_layer).float(), dim=1)
            if not rows.sum().isfinite():
                raise ValueError("The `calibration` inputs give NaN or infinite activations. Check the batches.")
            # A narrow layer keeps most of its input directions unprojected, or it could learn nothing.
            direction_count = min(self.max_direction_count, max(1, rows.shape[1] // 3))
            sketch = self.sketches.setdefault(layer, Sketch(direction_count, self.generator))
            sketch.add_rows(rows)
        self.cached_input = None if is_convolution else _CachedInput(weakref.ref(x), sketch)

    def _flatten_input(self, x: Tensor, base_layer: Any) -> Tensor:
        """Return one row for each token that is not padding, or for each patch of a convolution."""
        if isinstance(base_layer, nn.Conv2d):
            mode = "constant" if base_layer.padding_mode == "zeros" else base_layer.padding_mode
            x = F.pad(x, get_conv_padding(base_layer), mode)
            return F.unfold(x, base_layer.kernel_size, base_layer.dilation, 0, base_layer.stride).mT.flatten(0, -2)
        mask, rows = self.padding.find_mask(x), x.reshape(-1, x.shape[-1])
        return rows if mask is None else rows[mask.flatten().to(rows.device)]
