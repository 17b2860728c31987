import pytest
import torch

from benchmarks.tracking import PlainNetwork
from examples.rgbt_tracker.export import create_random_inputs
from examples.rgbt_tracker.network.model import Block, attend


def test_reordering_and_pruning_tokens_keep_outputs_and_gradients(network):
    inputs = create_random_inputs(network.architecture, 2)
    weights = [network.token_type_embed.weight, network.blocks[0].mlp.fc1.weight, network.blocks[1].attn.proj.weight]
    results = []
    for model in (network, PlainNetwork(network)):
        logits, boxes = model(**inputs)
        results.append([logits, boxes, *torch.autograd.grad(logits.square().mean() + boxes.square().mean(), weights)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("tokens", [48, 300])
def test_bfloat16_attention_matches_float32(tokens):
    exact = torch.randn(3, 2, tokens, 128, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    results = []
    for x in (exact.bfloat16().requires_grad_(), exact.requires_grad_()):
        output = attend(x[0, :, -16:], x[1], x[2], heads=2)
        results.append([output, *torch.autograd.grad(output.square().sum(), x)])
    for low, high in zip(*results, strict=True):
        assert (low - high).norm() < 0.01 * high.norm()


def test_stochastic_depth_drops_whole_samples_and_only_in_training():
    torch.manual_seed(0)
    block, x = Block(8, 2), torch.randn(1, 3, 8).expand(400, -1, -1)
    block.drop_path = 0.5
    untouched = (block(x, 3) == x).flatten(1).all(1)
    assert 70 < untouched.sum() < 130  # both branches are dropped a quarter of the time
    assert not (block.eval()(x, 3) == x).any()
