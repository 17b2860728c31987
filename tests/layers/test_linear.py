"""The fused linear layers, compared with PEFT's forward on the same factors."""

import copy
import shutil

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import attach_align_device_hook
from peft import get_peft_model
from peft.tuners import lora
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from gola_peft import GOLAConfig, repartition
from gola_peft.layers import linear
from gola_peft.ops import fused_linear
from gola_peft.ops.fused_linear import sample_dropout_mask

from ..helpers import TOKENS, build_gola, build_llama, compute_relative_error, get_trainable_parameters


@pytest.fixture
def transposed_gradient(monkeypatch):
    """Compute B's gradient as for a large batch on a CPU."""
    monkeypatch.setattr(fused_linear, "_MIN_TRANSPOSED_WORK", 1)


def build_layer(variant="linear", dropout=0.0, device="cpu"):
    def build_base():
        torch.manual_seed(0)
        return nn.Sequential(Conv1D(56, 72) if variant == "conv1d" else nn.Linear(72, 56, bias=variant != "no bias"))

    settings = {
        "target_modules": ["0"],
        "r": 16,
        "lora_dropout": dropout,
        "bias": "all" if variant == "bias" else "none",
    }
    if variant == "new":
        model = get_peft_model(build_base(), GOLAConfig(**settings, init_lora_weights=False))
    else:
        model = build_gola(build_base, settings)
    if variant == "calibrated":
        repartition(model, [{"input": torch.randn(80, 72)}])
    return model.to(device).train().get_base_model()[0]


def compute_output_and_gradients(layer, forward, x, autocast_dtype=None):
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast_dtype, enabled=autocast_dtype is not None):
        y = forward(layer, x)
    grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return [y, *torch.autograd.grad(y, [x, *get_trainable_parameters(layer)], grad_output)]


def run_fused_forward(layer, x):
    y = layer(x)
    assert not y.requires_grad or "Fused" in y.grad_fn.name()
    return y


@pytest.mark.parametrize("variant", ["linear", "no bias", "bias", "conv1d", "new", "calibrated"])
@pytest.mark.parametrize("shape", [(72,), (5, 72), (2, 3, 4, 72), (0, 72)])
def test_outputs_and_gradients_match_peft(variant, shape, device):
    layer, x = build_layer(variant, device=device), torch.randn(shape, device=device)
    torch.testing.assert_close(
        compute_output_and_gradients(layer, run_fused_forward, x),
        compute_output_and_gradients(layer, lora.Linear.forward, x),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("is_half_base", "autocast"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("variant", ["linear", "calibrated"])
@pytest.mark.usefixtures("transposed_gradient")
def test_half_precision_is_as_accurate_as_peft(variant, dtype, is_half_base, autocast, device):
    torch.manual_seed(0)
    layer, x = build_layer(variant, device=device), torch.randn(4, 50, 72, device=device)
    if is_half_base:
        x = x.to(dtype)
        layer.base_layer.to(dtype)
    float64_results = compute_output_and_gradients(copy.deepcopy(layer).double(), lora.Linear.forward, x.double())
    fused_results, peft_results = (
        compute_output_and_gradients(layer, forward, x, dtype if autocast else None)
        for forward in (run_fused_forward, lora.Linear.forward)
    )
    for fused_result, peft_result, float64_result in zip(fused_results, peft_results, float64_results, strict=True):
        assert fused_result.dtype == peft_result.dtype
        assert (
            compute_relative_error(fused_result, float64_result)
            <= 1.05 * compute_relative_error(peft_result, float64_result) + 1e-7
        )


@pytest.mark.parametrize("variant", ["linear", "no bias", "conv1d", "new", "calibrated"])
@pytest.mark.parametrize("shape", [(72,), (1, 1, 72), (2, 3, 72), (0, 72), (50, 72), (200, 72)])
@torch.no_grad()
def test_inference_matches_peft(variant, shape, device):
    layer, x = build_layer(variant, device=device), torch.randn(shape, device=device)
    torch.testing.assert_close(layer(x), lora.Linear.forward(layer, x))


@pytest.mark.parametrize("variant", ["linear", "calibrated"])
@pytest.mark.parametrize(("is_half_base", "autocast"), [(True, True), (True, False), (False, True)])
@torch.no_grad()
def test_half_precision_inference_is_as_accurate_as_peft(variant, is_half_base, autocast, device):
    layer, token_inputs = build_layer(variant, device=device), torch.randn(50, 2, 72, device=device)
    if is_half_base:
        token_inputs = token_inputs.bfloat16()
        layer.base_layer.bfloat16()
    float64_result = copy.deepcopy(layer).double()(token_inputs.double())
    with torch.autocast(token_inputs.device.type, torch.bfloat16, enabled=autocast):
        actual, peft_result = torch.stack([layer(x) for x in token_inputs]), lora.Linear.forward(layer, token_inputs)
    assert actual.dtype == peft_result.dtype
    assert compute_relative_error(actual, float64_result) <= 1.05 * compute_relative_error(peft_result, float64_result)


@pytest.mark.requires_bitsandbytes
@pytest.mark.requires_real_gpu
@pytest.mark.parametrize("bit_width", [4, 8])
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantized_layer_matches_peft(bit_width, is_calibrated, dtype, device, tmp_path):
    build_llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    settings = {"quantization_config": BitsAndBytesConfig(**{f"load_in_{bit_width}bit": True}), "device_map": device}
    model = build_gola(
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, **settings), {"target_modules": ["up_proj"]}
    ).train()
    if is_calibrated:
        repartition(model, [{"input_ids": TOKENS}])
    layer, x = model.get_base_model().model.layers[0].mlp.up_proj, torch.randn(3, 9, 64, dtype=dtype, device=device)
    reference_forward = getattr(lora, "Linear4bit" if bit_width == 4 else "Linear8bitLt").forward
    assert "Fused" in layer(x).grad_fn.next_functions[1][0].name()
    torch.testing.assert_close(
        compute_output_and_gradients(layer, type(layer).forward, x),
        compute_output_and_gradients(layer, reference_forward, x),
    )
    with torch.no_grad():
        torch.testing.assert_close(layer(x[:1, :1]), reference_forward(layer, x[:1, :1]))
        with torch.autocast(x.device.type, torch.bfloat16):
            assert layer(x[:1, :1]).dtype == layer(x).dtype == layer.base_layer(x).dtype
    layer.lora_dropout["default"] = nn.Dropout(0.5)
    assert_dropout_matches_peft(layer, reference_forward, x)


@pytest.mark.parametrize("shape", [(2, 72), (1, 2, 72)])
def test_inference_output_supports_in_place_operations(shape):
    layer, x = build_layer(), torch.randn(shape, requires_grad=True)
    checkpoint(layer, x, use_reentrant=True).relu_().sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(layer(x).relu().sum(), x))


def test_large_scale_does_not_overflow_float16():
    layer, x = build_layer(), torch.randn(5, 72) * 3e3
    layer.scaling["default"] = 32.0
    for weight in (layer.lora_B["default"].crucial, layer.lora_B["default"].redundant):
        weight.data /= 100
    with torch.autocast("cpu", torch.float16):
        y = run_fused_forward(layer, x)
    assert all(
        grad.isfinite().all()
        for grad in torch.autograd.grad(y, get_trainable_parameters(layer), torch.full_like(y, 1e-3))
    )


def test_half_precision_adapter_preserves_float32_base_accuracy():
    layer, x = build_layer(), torch.randn(50, 72)
    layer.lora_A.bfloat16(), layer.lora_B.bfloat16()
    assert compute_relative_error(run_fused_forward(layer, x), lora.Linear.forward(layer, x)) < 1e-6


@pytest.mark.usefixtures("transposed_gradient")
@torch.no_grad()
def test_jvp_and_flop_counter_include_every_matmul():
    layer, x = build_layer("calibrated"), torch.randn(200, 72)
    primal, tangent = layer.lora_A["default"].redundant.detach(), torch.randn(12, 72)

    def compute_output(redundant_weight):
        return torch.func.functional_call(layer, {"lora_A.default.redundant": redundant_weight}, x)

    assert (
        compute_relative_error(
            torch.func.jvp(compute_output, (primal,), (tangent,))[1],
            compute_output(primal + tangent) - compute_output(primal),
        )
        < 1e-5
    )
    layer.base_layer.bfloat16()
    with FlopCounterMode(display=False) as counter:
        layer(x.bfloat16())
    assert counter.get_total_flops() == 2 * 200 * (72 * 56 + 16 * (72 + 56))


def test_dropout_applies_under_no_grad():
    layer, x = build_layer(dropout=0.5), torch.randn(1, 72)
    with torch.no_grad():
        assert not torch.allclose(layer(x), layer(x))


@pytest.mark.parametrize("variant", ["bias", "conv1d", "new", "calibrated"])
@pytest.mark.parametrize("autocast_dtype", [None, torch.bfloat16])
def test_compiled_forward_supports_dynamic_shapes(variant, autocast_dtype):
    torch.compiler.reset()
    layer = build_layer(variant)
    compiled_forward = torch.compile(type(layer).forward, backend="aot_eager", fullgraph=True, dynamic=True)
    for row_count in (3, 40):
        x = torch.randn(2, row_count, 72)
        torch.testing.assert_close(
            compute_output_and_gradients(layer, compiled_forward, x, autocast_dtype),
            compute_output_and_gradients(layer, run_fused_forward, x, autocast_dtype),
        )


def test_unfused_path_compiles_without_graph_break(monkeypatch):
    monkeypatch.setattr(linear, "_needs_plain_formula", lambda x: torch.compiler.is_compiling())
    torch.compiler.reset()
    layer, x = build_layer("calibrated"), torch.randn(3, 72)
    compiled_forward = torch.compile(type(layer).forward, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        compute_output_and_gradients(layer, compiled_forward, x),
        compute_output_and_gradients(layer, lora.Linear.forward, x),
    )


@pytest.mark.requires_real_gpu
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_dropout_mask_is_unbiased_and_reused_in_backward(device):
    """With one row of A set to ones, the output sums the kept entries, and the input gradient is the scaled mask."""
    layer = build_layer("no bias", dropout=0.25, device=device)
    for parameter in (layer.base_layer.weight, *layer.lora_A["default"]._parameters.values()):
        if parameter is not None:
            parameter.data.zero_()
    layer.lora_A["default"].redundant.data[0] = 1
    layer.lora_B["default"].redundant.data[:, 0] = 1
    x = torch.ones(5001, 72, device=device, requires_grad=True)
    first_output, second_output = torch.compile(lambda x: (layer(x)[:, 0], layer(x)[:, 0]), fullgraph=True)(x)
    (input_gradient,) = torch.autograd.grad(first_output.sum(), x)
    torch.testing.assert_close(input_gradient.sum(1), first_output)
    assert ((input_gradient > 0).float().mean(0) - 0.75).abs().max() < 0.025
    assert torch.corrcoef(torch.stack([first_output, second_output]))[0, 1].abs() < 0.05


def test_torch_export_supports_dynamic_batch_size():
    layer = build_layer("calibrated").eval()
    with torch.no_grad():
        exported_program = torch.export.export(
            layer, (torch.randn(3, 72),), dynamic_shapes=[{0: torch.export.Dim("rows")}]
        )
    x = torch.randn(100, 72)
    torch.testing.assert_close(exported_program.module()(x), layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@torch.no_grad()
@pytest.mark.usefixtures("transposed_gradient")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracing")
def test_jit_trace_saves_and_loads(tmp_path):
    layer, x = build_layer("calibrated").eval(), torch.randn(100, 72)
    torch.jit.trace(layer, x[:50]).save(tmp_path / "layer.pt")
    loaded_module = torch.jit.load(tmp_path / "layer.pt")
    torch.testing.assert_close(loaded_module(x), layer(x))


@pytest.mark.usefixtures("transposed_gradient")
def test_batched_and_broadcast_gradients_match_peft():
    layer, x = build_layer("calibrated"), torch.randn(20, 72, requires_grad=True)
    inputs, grad_output = [x, *get_trainable_parameters(layer)], torch.randn(3, 20, 56)

    def compute_gradients(forward):
        batched_gradients = torch.autograd.grad(forward(layer, x), inputs, grad_output, is_grads_batched=True)
        return [*batched_gradients, *torch.autograd.grad(forward(layer, x).sum(), inputs)]

    assert (
        max(map(compute_relative_error, compute_gradients(run_fused_forward), compute_gradients(lora.Linear.forward)))
        < 1e-6
    )


def assert_dropout_matches_peft(layer, reference_forward, x):
    dropout = layer.lora_dropout["default"]
    torch.manual_seed(5)
    actual = compute_output_and_gradients(layer, type(layer).forward, x)
    torch.manual_seed(5)
    keep_mask = sample_dropout_mask(x, dropout.p).view(x.shape)
    dropout.forward = lambda x: x * keep_mask / (1 - dropout.p)
    torch.testing.assert_close(actual, compute_output_and_gradients(layer, reference_forward, x))


def test_dropout_matches_peft(device):
    layer, x = build_layer(dropout=0.3, device=device), torch.randn(3, 7, 72, device=device).transpose(0, 1)
    assert_dropout_matches_peft(layer, lora.Linear.forward, x)


@pytest.mark.parametrize("dropout_probability", [0.05, 0.5, 0.9])
def test_dropout_mask_has_uniform_keep_probability(dropout_probability, device):
    torch.manual_seed(0)
    keep_fraction = sample_dropout_mask(torch.empty(100_001, 8, device=device), dropout_probability).float().mean(0)
    assert (keep_fraction - (1 - dropout_probability)).abs().max() < 0.007


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_reuses_dropout_mask(use_reentrant):
    grads = []
    for run_layer in (lambda layer, x: layer(x), lambda layer, x: checkpoint(layer, x, use_reentrant=use_reentrant)):
        layer = build_layer(dropout=0.5)
        torch.manual_seed(1)
        run_layer(layer, torch.randn(5, 72, requires_grad=True)).sin().sum().backward()
        grads.append([parameter.grad for parameter in get_trainable_parameters(layer)])
    torch.testing.assert_close(*grads)


@pytest.mark.usefixtures("transposed_gradient")
def test_second_derivatives_match_peft_after_in_place_operation():
    layer, x = build_layer(), torch.randn(2, 5, 72, requires_grad=True)

    def compute_second_derivatives(forward):
        first_derivatives = torch.autograd.grad(
            forward(layer, x).relu_().sin().sum(), [x, *get_trainable_parameters(layer)], create_graph=True
        )
        return torch.autograd.grad(
            sum(grad.square().sum() for grad in first_derivatives), [x, *get_trainable_parameters(layer)]
        )

    assert all(
        compute_relative_error(actual, peft_result) < 1e-5
        for actual, peft_result in zip(
            compute_second_derivatives(run_fused_forward), compute_second_derivatives(lora.Linear.forward), strict=True
        )
    )


def test_hooks_and_vmap_use_unfused_path():
    layer, x, called_modules = build_layer(), torch.randn(5, 72), []
    expected = layer(x)
    torch.testing.assert_close(torch.vmap(layer)(x), expected)
    for module in (layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]):
        with module.register_forward_hook(lambda module, *_: called_modules.append(module)):
            torch.testing.assert_close(layer(x), expected)
        assert called_modules.pop() is module


def test_fused_path_is_used_only_with_no_op_device_hooks():
    layer, x = build_layer(), torch.randn(5, 72)
    expected = compute_output_and_gradients(layer, run_fused_forward, x)
    attach_align_device_hook(layer, execution_device=x.device)
    torch.testing.assert_close(compute_output_and_gradients(layer, run_fused_forward, x), expected)
    hooked_forward = layer.base_layer.forward
    layer.base_layer.forward = lambda x: hooked_forward(x) + 1
    torch.testing.assert_close(layer(x), expected[0] + 1)
    torch.testing.assert_close(cpu_offload(build_layer(), x.device)(x), expected[0])
