"""Small transformers models that `helpers` does not build, and a function that edits a saved adapter."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_SETTINGS = SIZES | {"vocab_size": 64, "pad_token_id": 0}
VISION_SETTINGS = SIZES | {"image_size": 8, "patch_size": 4}


def build_model(name, config):
    torch.manual_seed(0)
    return getattr(transformers, name)(config).eval()


def _build_moe(name, **settings):
    settings = TEXT_SETTINGS | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.1} | settings
    return build_model(f"{name}ForCausalLM", getattr(transformers, f"{name}Config")(**settings))


def build_mixtral(**settings):
    return _build_moe("Mixtral", **{"num_local_experts": 3} | settings)


def build_qwen2_moe():
    return _build_moe("Qwen2Moe", num_experts=4, moe_intermediate_size=12, shared_expert_intermediate_size=20)


def build_qwen3_moe():
    return _build_moe("Qwen3Moe", num_experts=4, moe_intermediate_size=12)


def build_gpt_oss():
    return _build_moe("GptOss", num_local_experts=4, head_dim=8, intermediate_size=16)


def build_bert(head="Model", **settings):
    return build_model(f"Bert{head}", transformers.BertConfig(**TEXT_SETTINGS | settings))


def build_roberta(**settings):
    return build_model("RobertaForSequenceClassification", transformers.RobertaConfig(**TEXT_SETTINGS | settings))


def build_vit(**settings):
    return build_model("ViTForImageClassification", transformers.ViTConfig(**VISION_SETTINGS | settings))


def build_llava():
    subconfigs = {
        "text_config": transformers.LlamaConfig(**TEXT_SETTINGS),
        "vision_config": transformers.CLIPVisionConfig(**VISION_SETTINGS),
    }
    return build_model("LlavaForConditionalGeneration", transformers.LlavaConfig(**subconfigs, image_token_index=63))


def build_qwen_with_vision():
    text_config = TEXT_SETTINGS | {"num_key_value_heads": 2, "head_dim": 16, "layer_types": ["full_attention"] * 2}
    vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    return build_model(
        "Qwen3_5ForConditionalGeneration",
        transformers.Qwen3_5Config(text_config=text_config, vision_config=vision_config),
    )


def build_whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    stack_sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    special_token_ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    audio_settings = {"num_mel_bins": 8, "max_source_positions": 4, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(vocab_size=64, d_model=16, **stack_sizes, **special_token_ids, **audio_settings)
    return build_model("WhisperForConditionalGeneration", config)


def rewrite_adapter(directory, transform_tensors=None, **settings):
    """Update a saved adapter's config with `settings`, and apply `transform_tensors` to its state dict."""
    config_path, weights_path = Path(directory, "adapter_config.json"), Path(directory, "adapter_model.safetensors")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    if transform_tensors:
        save_file(
            {key: tensor.clone() for key, tensor in transform_tensors(load_file(weights_path)).items()}, weights_path
        )
