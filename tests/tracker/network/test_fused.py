import pytest
import torch
import torch.nn.functional as F

from benchmarks.tracking import PlainNetwork
from examples.rgbt_tracker.export import create_random_inputs
from examples.rgbt_tracker.network import onednn
from examples.rgbt_tracker.network.fused import Projection, fuse_network
from examples.rgbt_tracker.network.model import attend

needs_onednn = pytest.mark.skipif(not onednn.is_fast(torch.device("cpu"), torch.float32), reason="needs AVX-512 VNNI")
parametrize_kernels = pytest.mark.parametrize("packed", [False, pytest.param(True, marks=needs_onednn)])


@needs_onednn
@pytest.mark.parametrize("tokens", [48, 300])
def test_onednn_attention_matches_pytorchs(tokens):
    q, k, v = torch.randn(2, tokens, 384, generator=torch.Generator().manual_seed(0)).bfloat16().float().chunk(3, -1)
    exact = attend(q[:, -16:], k, v, heads=2)
    torch.testing.assert_close(onednn.attend(q[:, -16:], k, v, heads=2), exact)
    assert (onednn.attend(*(x.bfloat16() for x in (q[:, -16:], k, v)), heads=2) - exact).norm() < 0.01 * exact.norm()


@parametrize_kernels
@torch.no_grad()
def test_fusing_keeps_outputs_and_is_as_accurate_as_autocast(network, packed):
    inputs = create_random_inputs(network.architecture, 3)
    exact = network(**inputs)
    torch.testing.assert_close(fuse_network(network, torch.float32, packed=packed)(**inputs), exact)
    with torch.autocast("cpu", torch.bfloat16):
        autocast = PlainNetwork(network)(**inputs)
    for actual, reference, truth in zip(
        fuse_network(network, torch.bfloat16, packed=packed)(**inputs), autocast, exact, strict=True
    ):
        assert 0 < (actual - truth).norm() <= (reference - truth).norm()


@parametrize_kernels
@torch.no_grad()
def test_int8_rounds_each_token_and_output_on_its_own_scale(packed):
    torch.manual_seed(0)
    layer, scale = torch.nn.Linear(64, 24, bias=False), torch.logspace(-3, 1, 24)
    layer.bias = torch.nn.Parameter(torch.full((24,), 1e-4))
    x = torch.randn(2, 20, 64) * torch.logspace(-2, 2, 20)[:, None]
    x[0, 0] = 0
    exact, rounded = layer(x) * scale, Projection([layer], torch.int8, packed, scale)(x)
    for axis in (1, 2):
        assert ((rounded - exact).norm(dim=axis) < 0.04 * exact.norm(dim=axis)).all()
    assert not torch.allclose(rounded, exact)


@parametrize_kernels
@torch.no_grad()
def test_int8_is_the_product_of_the_rounded_operands(packed):
    def rounded(rows):
        steps = rows.abs().amax(-1, keepdim=True) / 127
        return (rows / steps).round() * steps

    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 24), torch.randn(2, 20, 64)
    x[0, 0] = layer.weight[0] = 0.125  # the largest products, which saturate kernels that sum in 16 bits
    expected = F.gelu(F.linear(rounded(x), rounded(layer.weight), layer.bias))
    torch.testing.assert_close(Projection([layer], torch.int8, packed, gelu=True)(x), expected)


@pytest.mark.parametrize("capabilities", [{}, {"avx2": True, "avx512_vnni": False}])
def test_other_processors_keep_pytorchs_kernels(monkeypatch, capabilities):
    assert not onednn.is_fast(torch.device("cuda"), torch.float32)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    assert not onednn.is_fast(torch.device("cpu"), torch.float32)
