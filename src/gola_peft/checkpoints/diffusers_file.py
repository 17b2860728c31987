"""Read the single-file LoRA format of diffusers, which has no adapter_config.json."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ..utils.diffusers_format import convert_to_peft_keys, infer_lora_settings
from ..utils.key_names import FACTOR_KEY_PATTERN, get_saved_key
from . import files

_COMPONENT_PATTERN = re.compile(
    r"(unet|transformer(_\d)?|text_encoder(_\d)?|(model\.)?diffusion_model|text_encoders\.\w+)\."
)


_KOHYA_KEY_PATTERN = re.compile(r"\.lora_down\.|\.alpha$")
_PROCESSOR_KEY_PATTERN = re.compile(r"(?:\.processor)?\.(?P<projection>\w+)_lora\.(?P<direction>down|up)\.")
_PROCESSOR_MAGNITUDE_PATTERN = re.compile(r"(?:\.processor)?\.(?P<projection>to_(?:q|k|v|out))\.lora_magnitude_vector")
_DENOISER_PROJECTIONS = {"to_out": "to_out.0"}
_TEXT_ENCODER_PROJECTIONS = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out": "out_proj"}
_LOADER_REMEDY = (
    "Load it with the pipeline's load_lora_weights or the model's load_lora_adapter, and pass the adapted model (such "
    "as pipeline.unet) to from_lora. Then unload the LoRA, or reload the model, before adding the result."
)


def find_diffusers_file(path: Path) -> Path | None:
    """Return the diffusers LoRA file that `path` is or contains, or None if there is none."""
    candidates = [path] if path.is_file() else [path / name for name in files.DIFFUSERS_WEIGHTS_NAMES]
    for weights_path in candidates:
        if not weights_path.is_file() or weights_path.suffix not in (".safetensors", ".bin"):
            continue
        is_peft_file = weights_path.name in files.WEIGHTS_NAMES or (weights_path.parent / files.CONFIG_NAME).exists()
        if path.name in files.DIFFUSERS_WEIGHTS_NAMES or not is_peft_file:
            return weights_path
    return None


def read_diffusers_file(path: Path, component: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings and tensors of one component of a pipeline, such as its "unet"."""
    tensors = files.read_tensors(path)
    if any(key.startswith("base_model.") for key in tensors):
        raise ValueError(
            f"{path} contains a PEFT adapter's weights. Put it in the directory of its {files.CONFIG_NAME}, under the "
            f"name adapter_model{path.suffix}. If it is a diffusion model's LoRA and has no config: {_LOADER_REMEDY}"
        )
    if any(map(_KOHYA_KEY_PATTERN.search, tensors)):
        raise ValueError(f"{path} is in Kohya's format. {_LOADER_REMEDY}")
    component = _resolve_component(path, tensors, component)
    prefix = f"{component}." if component else ""

    def select_component(entries: dict[str, Any]) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}

    tensors = _convert_legacy_keys(select_component(tensors), is_text_encoder=component.startswith("text_encoder"))
    if not any(FACTOR_KEY_PATTERN.fullmatch(get_saved_key(key)) for key in tensors):
        raise ValueError(
            f"{path} has no LoRA tensors in PEFT's or diffusers' format. If it is a diffusion model's LoRA in another "
            f"format: {_LOADER_REMEDY}"
        )
    settings = {}
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            settings = select_component(json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}")))
    return settings or infer_lora_settings(tensors), tensors


def _resolve_component(path: Path, tensors: dict[str, Tensor], component: str | None) -> str:
    """Return the key prefix of `component` in the file, which is empty if the keys have none."""
    components = sorted({match[1] if (match := _COMPONENT_PATTERN.match(key)) else "" for key in tensors})
    if component is None and len(components) == 1:
        return components[0]
    if component is not None and component in components:
        return component
    if component in ("unet", "transformer"):
        # ComfyUI has one name for both, and files of attention processors have no prefix.
        for name in components:
            if name.endswith("diffusion_model") or components == [""]:
                return name
    raise ValueError(
        f"{path} adapts the components {components}, but component={component!r}. Choose one with `component`."
    )


def _convert_legacy_keys(tensors: dict[str, Tensor], is_text_encoder: bool) -> dict[str, Tensor]:
    """Convert the keys that diffusers has written for a LoRA to PEFT's.

    In a UNet, `processor.to_q_lora.down` and `to_q.lora.down` become `to_q.lora_A`. In a text encoder,
    `to_q_lora.down` and `q_proj.lora_linear_layer.down` become `q_proj.lora_A`.
    """
    projections = _TEXT_ENCODER_PROJECTIONS if is_text_encoder else _DENOISER_PROJECTIONS
    has_processor_keys = any(map(_PROCESSOR_KEY_PATTERN.search, tensors))

    def get_projection(match: re.Match[str]) -> str:
        return projections.get(match["projection"], match["projection"])

    converted = {}
    for key, tensor in tensors.items():
        if has_processor_keys:  # in other files, `to_out` may be a linear layer itself
            key = _PROCESSOR_KEY_PATTERN.sub(lambda match: f".{get_projection(match)}.lora.{match['direction']}.", key)
            key = _PROCESSOR_MAGNITUDE_PATTERN.sub(lambda match: f".{get_projection(match)}.lora_magnitude_vector", key)
        converted[key.replace(".lora_linear_layer.", ".lora.")] = tensor
    return convert_to_peft_keys(converted)
