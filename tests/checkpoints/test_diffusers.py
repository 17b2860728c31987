"""diffusers' LoRA files, read by from_lora and written by to_lora or by diffusers itself."""

import diffusers
import pytest
import torch
from diffusers import StableDiffusionPipeline
from diffusers.training_utils import _collate_lora_metadata
from diffusers.utils import convert_state_dict_to_diffusers, convert_unet_state_dict_to_peft
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import save_file

from gola_peft import GOLAConfig, from_lora, last_penalty, to_lora

from ..helpers import (
    IMAGES,
    build_gola,
    build_llama,
    build_trained_lora,
    compute_relative_error,
    flatten_ranks,
    get_trainable_parameters,
)


def build_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    )


def run_denoiser(model):
    return model(IMAGES, 3, IMAGES[:, 0]).sample


@pytest.mark.parametrize("source_format", ["in memory", "file with metadata", "pipeline file", "comfyui"])
def test_unet_lora_converts_trains_and_exports(source_format, tmp_path):
    alpha = 8 if source_format in ("pipeline file", "comfyui") else 20
    source_model = build_trained_lora(
        build_unet(), lora_alpha=alpha, target_modules=["to_q", "to_out.0", "conv1"]
    ).get_base_model()
    if source_format == "in memory":
        config = from_lora(source_model)
    elif source_format == "file with metadata":
        source_model.save_lora_adapter(tmp_path / "lora")
        config = from_lora(tmp_path / "lora")
    elif source_format == "comfyui":
        tensors = {f"diffusion_model.{key}": tensor for key, tensor in get_peft_model_state_dict(source_model).items()}
        save_file(tensors, tmp_path / "style.safetensors")
        config = from_lora(tmp_path / "style.safetensors")
        assert from_lora(tmp_path / "style.safetensors", component="unet") == config
    else:
        tensors = diffusers.utils.convert_state_dict_to_diffusers(get_peft_model_state_dict(source_model))
        tensors = {f"unet.{key}": tensor for key, tensor in tensors.items()}
        save_file(tensors | {"text_encoder.q.lora_A.weight": torch.ones(2, 2)}, tmp_path / "style.safetensors")
        with pytest.raises(ValueError, match="Choose one with `component`"):
            from_lora(tmp_path / "style.safetensors")
        config = from_lora(tmp_path / "style.safetensors", component="unet")

    model = build_unet()
    model.add_adapter(config)
    assert compute_relative_error(run_denoiser(model), run_denoiser(source_model)) < 1e-5
    run_denoiser(model).sin().mean().backward()
    torch.optim.AdamW(get_trainable_parameters(model), 1e-2).step()
    assert last_penalty(model) > 0 and compute_relative_error(run_denoiser(model), run_denoiser(source_model)) > 1e-3
    to_lora(model, tmp_path / "export", component="unet")
    loaded_model = build_unet()
    loaded_model.load_lora_adapter(tmp_path / "export", prefix="unet", weight_name="pytorch_lora_weights.safetensors")
    assert compute_relative_error(run_denoiser(loaded_model), run_denoiser(model)) < 1e-5


def test_foreign_layer_names_raise_with_comfyui_hint(tmp_path):
    tensors = {f"diffusion_model.input_blocks.1.to_q.lora_{side}.weight": torch.eye(8) for side in "AB"}
    save_file(tensors, tmp_path / "style.safetensors")
    with pytest.raises(ValueError, match=r"ComfyUI.*load_lora_weights"):
        build_unet().add_adapter(from_lora(tmp_path / "style.safetensors"))


def test_diffusers_export_rejects_modules_to_save(tmp_path):
    model = build_gola(build_unet, {"target_modules": ["to_q"], "modules_to_save": ["conv_out"]})
    with pytest.raises(ValueError, match="would not load conv_out"):
        to_lora(model, tmp_path, component="unet")


def test_kohya_format_raises(tmp_path):
    save_file({"lora_unet_mid.lora_down.weight": torch.ones(2, 2)}, tmp_path / "style.safetensors")
    with pytest.raises(ValueError, match="Kohya"):
        from_lora(tmp_path / "style.safetensors")


LORA_SETTINGS = {
    "default": {},
    "per-layer scales": {
        "use_rslora": True,
        "rank_pattern": {"conv1": 4},
        "alpha_pattern": {"to_q": 3},
        "lora_bias": True,
    },
    "dora": {"use_dora": True},
}
UNET_INPUTS = {"sample": IMAGES, "timestep": torch.tensor([3] * 4), "encoder_hidden_states": IMAGES[:, 0]}


def build_converted_unet(settings, **overrides):
    model = build_unet()
    model.add_adapter(
        from_lora(build_trained_lora(build_unet(), target_modules=["to_q", "conv1"], **settings), **overrides)
    )
    return model


def run_training_step(model):
    run_denoiser(model).sin().mean().backward()
    torch.optim.AdamW(get_trainable_parameters(model), 1e-2).step()
    return model


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("case", LORA_SETTINGS)
def test_diffusers_save_methods_preserve_outputs(case, tmp_path):
    model = run_training_step(
        build_converted_unet(LORA_SETTINGS[case], calibration=[UNET_INPUTS] if case == "default" else None)
    )
    model.save_lora_adapter(tmp_path / "model")
    tensors = convert_state_dict_to_diffusers(get_peft_model_state_dict(model))
    StableDiffusionPipeline.save_lora_weights(tmp_path / "script", tensors)
    StableDiffusionPipeline.save_lora_weights(tmp_path / "metadata", tensors, **_collate_lora_metadata({"unet": model}))
    for subdirectory, prefix in (("model", None), ("script", "unet"), ("metadata", "unet")):
        loaded_model = build_unet()
        loaded_model.load_lora_adapter(tmp_path / subdirectory, prefix, weight_name="pytorch_lora_weights.safetensors")
        assert compute_relative_error(run_denoiser(loaded_model), run_denoiser(model)) < 1e-5
    assert compute_relative_error(run_denoiser(build_unet()), run_denoiser(model)) > 0.01


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("case", LORA_SETTINGS)
def test_diffusers_state_dict_round_trip_preserves_outputs_and_crucial_ranks(case):
    model, resumed_model = (
        run_training_step(build_converted_unet(LORA_SETTINGS[case])),
        build_converted_unet(LORA_SETTINGS[case]),
    )
    tensors = convert_unet_state_dict_to_peft(convert_state_dict_to_diffusers(get_peft_model_state_dict(model)))
    assert not set_peft_model_state_dict(resumed_model, tensors).unexpected_keys
    assert compute_relative_error(run_denoiser(resumed_model), run_denoiser(model)) < 1e-5
    assert torch.equal(flatten_ranks(resumed_model, "crucial"), flatten_ranks(model, "crucial"))


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_gola_state_dict_loads_without_conversion():
    settings = {"lora_bias": True, "modules_to_save": ["conv_out"]}
    model, resumed_model = run_training_step(build_converted_unet(settings)), build_converted_unet(settings)
    set_peft_model_state_dict(resumed_model, get_peft_model_state_dict(model))
    assert torch.equal(run_denoiser(resumed_model), run_denoiser(model))


def test_unrelated_lora_state_dict_raises():
    tensors = get_peft_model_state_dict(
        build_trained_lora(build_unet(), 2, target_modules=["to_q", "conv1"]).get_base_model()
    )
    (new_model := build_unet()).add_adapter(GOLAConfig(target_modules=["to_q", "conv1"], lora_alpha=16))
    for model in (build_converted_unet({}), new_model):
        with pytest.raises(ValueError, match="plain LoRA weights"):
            set_peft_model_state_dict(model, tensors)


def test_unsupported_diffusers_save_raises_with_to_lora_hint(tmp_path):
    model_with_head = build_converted_unet({"modules_to_save": ["conv_out"]})
    (text_encoder := build_llama()).add_adapter(from_lora(build_trained_lora(build_llama())))
    with pytest.raises(ValueError, match="to_lora"):
        model_with_head.save_lora_adapter(tmp_path)
    for model in (model_with_head, text_encoder, build_gola(build_unet, {"target_modules": ["to_q"]})):
        with pytest.raises(ValueError, match="to_lora"):
            convert_state_dict_to_diffusers(get_peft_model_state_dict(model))
        with pytest.raises(ValueError, match="to_lora"):
            StableDiffusionPipeline.save_lora_weights(tmp_path, get_peft_model_state_dict(model))
    assert not list(tmp_path.iterdir())
