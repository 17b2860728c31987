"""Replay follows the effective batch, however the loop splits or hides it."""

import pytest
import torch
from torch import nn

from ..helpers import build_llama, get_trainable_parameters
from .calibrated import build_calibrated, compute_loss, sample_noise

BATCH = torch.randint(3, 60, (96, 10), generator=torch.Generator().manual_seed(2))
EXAMPLES = [{"input_ids": torch.randint(3, 30, (128, 10), generator=torch.Generator().manual_seed(1))}]


def record_replay_sizes(model, input_module):
    """Step, and return the number of samples in each replay pass."""
    sizes = []
    with input_module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        torch.optim.SGD(get_trainable_parameters(model), 0.1).step()
    return sizes


def accumulate_gradients(model, batch=BATCH):
    for input_ids in batch.chunk(24):
        compute_loss(model, input_ids).backward()


def sum_losses(model):
    sum(compute_loss(model, input_ids) for input_ids in BATCH.chunk(24)).backward()


def accumulate_with_checkpointing(model, is_reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    accumulate_gradients(model.train())


def accumulate_compiled(model):
    torch.compiler.reset()
    accumulate_gradients(torch.compile(model, backend="aot_eager", fullgraph=True))


def accumulate_around_layers(model):
    """As fused kernels do, which read the factors without calling the layer."""
    for block in model.get_base_model().model.layers:
        for name in ("q_proj", "v_proj"):
            layer = getattr(block.self_attn, name)
            layer._call_impl = layer.forward
    accumulate_gradients(model)


def accumulate_after_evaluation(model):
    compute_loss(model, BATCH)
    accumulate_gradients(model)


LOOPS = {
    "accumulated": accumulate_gradients,
    "summed losses": sum_losses,
    "checkpointed": lambda model: accumulate_with_checkpointing(model, False),
    "reentrant": lambda model: accumulate_with_checkpointing(model, True),
    "compiled": accumulate_compiled,
    "fused kernels": accumulate_around_layers,
    "after evaluation": accumulate_after_evaluation,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_micro_batches_replay_twelfth_of_their_total_in_small_passes(loop):
    model = build_calibrated(examples=EXAMPLES)
    LOOPS[loop](model)
    assert record_replay_sizes(model, model.get_input_embeddings()) == [4, 4]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_compiled_model_with_adapted_embeddings_replays_twelfth_of_batch():
    model = build_calibrated(lora={"target_modules": ["embed_tokens", "q_proj"]}, examples=EXAMPLES)
    accumulate_compiled(model)
    assert record_replay_sizes(model, model.get_input_embeddings()) == [4, 4]


def test_large_batch_replays_more_than_one_stored_batch():
    model = build_calibrated(examples=EXAMPLES)
    compute_loss(model, BATCH.repeat(6, 1)).backward()
    assert sum(record_replay_sizes(model, model.get_input_embeddings())) == pytest.approx(6 * 96 / 12, rel=0.15)


def test_compiled_model_without_embeddings_replays_twelfth_of_batch():
    torch.compiler.reset()
    examples = [{"input": sample_noise(128, 16)}]
    model = build_calibrated(lambda: nn.Sequential(nn.Linear(16, 8)), {"target_modules": ["0"]}, examples)
    torch.compile(model, backend="aot_eager", fullgraph=True)(sample_noise(96, 16)).sum().backward()
    assert record_replay_sizes(model, model.get_base_model()[0]) == [8]


@pytest.mark.parametrize("head", ["CausalLM", "SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_model_with_cache_enabled_replays_padded_samples(head, is_reentrant):
    examples = [{"input_ids": token_ids[: 3 + index % 7]} for index, token_ids in enumerate(BATCH.tolist())]

    def train_steps(is_checkpointed):
        model = build_calibrated(lambda: build_llama(head, use_cache=True).eval(), {"r": 8}, examples).train()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        optimizer = torch.optim.SGD(get_trainable_parameters(model), 0.5)
        for _ in range(4):
            model(input_ids=BATCH).logits.sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert model.config.use_cache
        return get_trainable_parameters(model)

    torch.testing.assert_close(train_steps(True), train_steps(False), rtol=1e-3, atol=1e-4)
