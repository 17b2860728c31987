import pytest
import torch
from peft import get_peft_model

from gola_peft import GOLAConfig

from ..helpers import (
    build_gola,
    build_llama,
    build_trained_lora,
    flatten_ranks,
    get_trainable_parameters,
    list_factors,
    train_model,
)

LORA_SETTINGS = {"target_modules": ["embed_tokens", "q_proj"]}


def disable_and_enable_adapter(model, _):
    with model.disable_adapter():
        pass


def reload_adapter(model, directory):
    model.save_pretrained(directory)
    model.load_adapter(directory, "default", is_trainable=True)


def merge_and_unmerge(model, _):
    model.merge_adapter()
    model.unmerge_adapter()


@pytest.mark.parametrize(
    "operation",
    [
        disable_and_enable_adapter,
        reload_adapter,
        merge_and_unmerge,
        lambda model, _: model.set_adapter("default"),
        lambda model, _: model.set_requires_grad("default"),
    ],
)
def test_peft_operations_keep_crucial_ranks_frozen(operation, tmp_path):
    model = build_gola(lora=LORA_SETTINGS)
    crucial_before = flatten_ranks(model, "crucial")
    operation(model, tmp_path)
    gola_parameter_count, lora_parameter_count = (
        sum(map(torch.numel, get_trainable_parameters(peft_model)))
        for peft_model in (model, build_trained_lora(build_llama(), **LORA_SETTINGS))
    )
    assert gola_parameter_count == 0.75 * lora_parameter_count
    assert torch.equal(flatten_ranks(train_model(model), "crucial"), crucial_before)


def test_crucial_ranks_get_no_update_or_optimizer_state_when_unfrozen():
    model = build_gola(lora=LORA_SETTINGS).requires_grad_(True)
    crucial_before = flatten_ranks(model, "crucial")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    assert torch.equal(flatten_ranks(train_model(model, 3, optimizer), "crucial"), crucial_before)
    assert all(
        factor.redundant in optimizer.state and factor.crucial not in optimizer.state for factor in list_factors(model)
    )


@pytest.mark.parametrize(
    "write_weight",
    [
        lambda weight: weight.data.zero_(),
        lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
        lambda weight: weight.data.__setitem__(0, 1.0),
        lambda weight: weight.data[0].zero_(),
        lambda weight: weight.detach().mul_(2),
        lambda weight: weight.data.__imul__(2),
        lambda weight: weight.data.view(-1).zero_(),
        lambda weight: weight.T.zero_(),
        lambda weight: weight.data.chunk(2)[1].fill_(1),
        lambda weight: weight.data.float().contiguous().add_(1),
        lambda weight: torch.mul(weight.data, 0, out=weight.data),
        lambda weight: torch._foreach_zero_([weight.data]),
        torch.nn.init.zeros_,
        torch.nn.init.normal_,
    ],
)
def test_in_place_write_to_concatenated_weight_raises(write_weight):
    with pytest.raises(RuntimeError, match="would be lost"):
        write_weight(list_factors(build_gola())[0].weight)


def test_training_saved_config_without_weights_raises(tmp_path):
    build_gola().save_pretrained(tmp_path)
    config = GOLAConfig.from_pretrained(tmp_path)
    config.inference_mode = False
    with pytest.raises(RuntimeError, match="without its weights"):
        train_model(get_peft_model(build_llama(), config))
