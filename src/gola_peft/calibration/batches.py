"""Split batches of keyword inputs into `InputBatch`es that are within a token budget."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..distillation.handlers.base import select_outputs
from ..distillation.inputs import InputBatch, run_model
from ..utils.modules import get_float_dtype
from .forward_options import OUTPUT_OPTIONS, get_output_overrides, keep_last_logits
from .generation import generate_decoder_inputs
from .padding import get_token_mask, get_transformers_model, has_decoder
from .records import Record, count_samples
from .token_samples import IGNORED_LABEL, MAX_SAMPLE_TOKENS, TARGET_MASK_FIELDS

MAX_BATCH_SIZE = 16
MAX_BATCH_TOKENS = MAX_SAMPLE_TOKENS  # with padding
TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "use_cache", *OUTPUT_OPTIONS}
CACHE_INPUTS = ("past_key_values", "cache_params", "cache_position")
LOSS_INPUTS = (
    *("labels", "label", "shift_labels", "start_positions", "end_positions", *TARGET_MASK_FIELDS),
    *("return_loss", "num_items_in_batch", "logits_to_keep"),
)
_DECODER_INPUTS = {"decoder_input_ids", "decoder_attention_mask"}


def split_batch(model: nn.Module, batch: Record, is_synthetic: bool = False) -> Iterator[InputBatch]:
    """Split a batch into batches of samples of similar length, without labels and common trailing padding."""
    input_batch = _build_input_batch(model, batch)
    input_batch.is_synthetic = is_synthetic
    mask = get_token_mask(input_batch.inputs)
    if mask is not None and not mask.any():
        return
    if input_batch.sample_count > 1 and not _has_independent_samples(model, input_batch):
        input_batch.sample_count = 1
    order = torch.arange(input_batch.sample_count)
    if mask is not None and len(mask) == input_batch.sample_count:
        order = mask.sum(1).argsort(stable=True)
        order = order[mask[order].any(1)]
    # Without a padding token, a decoder with a classification head accepts only one sample at a time.
    transformers_model, max_batch_size = get_transformers_model(model), MAX_BATCH_SIZE
    if hasattr(transformers_model, "score"):
        pad_token_id = getattr(transformers_model.config.get_text_config(), "pad_token_id", None)
        max_batch_size = 1 if pad_token_id is None else MAX_BATCH_SIZE
    for indices in _group_by_token_budget(order.tolist(), _measure_widths(input_batch), max_batch_size):
        yield _trim_padding(input_batch.select_samples(torch.tensor(indices)))


def can_generate_text(model: nn.Module) -> bool:
    """Return whether `model` is a transformers model that generates text from text, or PEFT's wrapper of one."""
    inner_model = get_transformers_model(model)
    if inner_model is None or not _forwards_inputs(model, inner_model):
        return False
    return inner_model.can_generate() and inner_model.main_input_name == "input_ids"


def _build_input_batch(model: nn.Module, batch: Record) -> InputBatch:
    transformers_model, sample_count = get_transformers_model(model), count_samples(batch)
    inputs = {name: _copy_input(name, value) for name, value in batch.items() if name not in CACHE_INPUTS}
    if "use_cache" in inputs:
        inputs["use_cache"] = False
    if transformers_model is None:
        return InputBatch(inputs, sample_count, get_float_dtype(model))

    loss_inputs, loss_mask = {name: inputs.pop(name) for name in LOSS_INPUTS if name in inputs}, None
    is_direct = _forwards_inputs(model, transformers_model)
    if is_direct:
        inputs = {name: value for name, value in inputs.items() if name not in (*OUTPUT_OPTIONS, "use_cache")}
    if has_decoder(transformers_model):
        if not inputs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
            inputs |= _build_decoder_inputs(transformers_model, inputs, loss_inputs.get("labels"))
    elif transformers_model.can_generate():
        loss_mask = _build_loss_mask(inputs, loss_inputs)
    if is_direct:
        inputs |= get_output_overrides(transformers_model)
        if "use_cache" in batch or "use_cache" in inspect.signature(transformers_model.forward).parameters:
            inputs["use_cache"] = False
    return InputBatch(inputs, sample_count, get_float_dtype(model), loss_mask)


def _copy_input(name: str, value: Any) -> Any:
    """Copy the input `name` to the CPU, as tensors and JSON data."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(value) if value.ndim and value.dtype.kind in "biuf" else _copy_input(name, value.tolist())
    if isinstance(value, Mapping):
        return {key: _copy_input(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_copy_input(name, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(
        f"A `calibration` batch has a value of type {type(value).__name__} in `{name}`. Give tensors, numbers and "
        "strings, or lists and dicts of them."
    )


def _build_loss_mask(inputs: Record, loss_inputs: Record) -> Tensor | None:
    """Return the positions that predict a target token. A sample that has none gets all its positions."""
    masks = [loss_inputs[name] for name in TARGET_MASK_FIELDS if isinstance(loss_inputs.get(name), Tensor)]
    if isinstance(loss_inputs.get("labels"), Tensor):
        masks = [loss_inputs["labels"] != IGNORED_LABEL]
    if not masks or any(mask.shape != getattr(inputs.get("input_ids"), "shape", None) for mask in masks):
        return None
    predicts_target = F.pad(torch.stack([mask.bool() for mask in masks]).all(0)[:, 1:], (0, 1))
    token_mask = get_token_mask(inputs)
    if token_mask is None or token_mask.shape != predicts_target.shape:
        token_mask = torch.ones_like(predicts_target)
    predicts_target &= token_mask
    return torch.where(predicts_target.any(1, keepdim=True), predicts_target, token_mask)


def _forwards_inputs(model: Any, transformers_model: nn.Module) -> bool:
    """Return whether `model` passes its keyword inputs unchanged to `transformers_model`."""
    is_wrapper = hasattr(model, "get_base_model") and model.get_base_model() is transformers_model
    return model is transformers_model or is_wrapper


def _build_decoder_inputs(transformers_model: Any, inputs: dict[str, Any], labels: Tensor | None) -> dict[str, Tensor]:
    """Return the shifted labels as the decoder's inputs, or the model's own answers if there are no labels."""
    if labels is None:
        token_ids, mask = generate_decoder_inputs(transformers_model, inputs)
    else:
        start_id = transformers_model.generation_config.decoder_start_token_id
        start_id = transformers_model.config.decoder_start_token_id if start_id is None else start_id
        token_ids, mask = F.pad(labels[:, :-1], (1, 0), value=start_id).clamp(min=0), labels != IGNORED_LABEL
    return {"decoder_input_ids": token_ids, "decoder_attention_mask": inputs.get("decoder_attention_mask", mask.long())}


def _has_independent_samples(model: nn.Module, batch: InputBatch) -> bool:
    """Return whether the first axis is the batch axis: a sample gives the same outputs alone as in a batch."""
    transformers_model = get_transformers_model(model)
    if batch.inputs.keys() <= TEXT_INPUTS | _DECODER_INPUTS and transformers_model is not None:
        return True
    try:
        with keep_last_logits(transformers_model):
            single_outputs = select_outputs(run_model(model, batch.select_samples(torch.tensor([1]))))
            pair_outputs = select_outputs(run_model(model, batch.select_samples(torch.tensor([0, 1]))))
        pairs = [
            [output.float().nan_to_num(neginf=0) for output in (single_outputs[name], pair_output.chunk(2)[1])]
            for name, pair_output in pair_outputs.items()
        ]
    except (RuntimeError, ValueError, IndexError):  # such as several images per sample; an invalid batch fails later
        return False
    return all(
        actual.shape == expected.shape and (actual - expected).norm() <= 0.1 * expected.norm()
        for actual, expected in pairs
    )


def _measure_widths(batch: InputBatch) -> list[int]:
    """Return each sample's number of positions after `_trim_padding`, or 0 if it has no tokens."""
    widths = torch.zeros(batch.sample_count, dtype=torch.long)
    for prefix in ("", "decoder_"):
        tokens = batch.inputs.get(f"{prefix}input_ids", batch.inputs.get(f"{prefix}inputs_embeds"))
        if not isinstance(tokens, Tensor) or tokens.ndim < 2:
            continue
        mask = batch.inputs.get(f"{prefix}attention_mask")
        if isinstance(mask, Tensor) and mask.shape == tokens.shape == (batch.sample_count, tokens.shape[1]):
            widths = widths.maximum((mask.bool() * torch.arange(1, mask.shape[1] + 1)).amax(1))
        else:
            widths = widths.clamp(min=tokens.shape[1])
    return widths.tolist()


def _group_by_token_budget(order: list[int], widths: list[int], max_batch_size: int) -> Iterator[list[int]]:
    """Split the sample indices in `order` into runs of at most `MAX_BATCH_TOKENS` positions, or of one sample."""
    group: list[int] = []
    for index in order:
        padded_count = (len(group) + 1) * max(widths[member] for member in (*group, index))
        if group and (len(group) == max_batch_size or padded_count > MAX_BATCH_TOKENS):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def _trim_padding(batch: InputBatch) -> InputBatch:
    """Remove the trailing padding that all samples have. Leading padding stays, since positions may count it."""
    for prefix in ("", "decoder_"):
        mask = batch.inputs.get(f"{prefix}attention_mask")
        if f"{prefix}input_ids" in batch.inputs and isinstance(mask, Tensor) and mask.ndim == 2 and mask.any():
            length = int(mask.any(0).nonzero().max()) + 1
            for name, value in batch.inputs.items():
                is_per_token = name.endswith(("_ids", "attention_mask")) and name.startswith("decoder_") == bool(prefix)
                if is_per_token and isinstance(value, Tensor) and value.shape[-1] == mask.shape[1]:
                    batch.inputs[name] = value[..., :length].contiguous()
            if batch.loss_mask is not None:
                batch.loss_mask = batch.loss_mask[:, :length].contiguous()
    return batch
