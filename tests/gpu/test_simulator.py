"""The simulated GPU fails where a real one would."""

import copy

import pytest
import torch
from torch import nn

from .simulator import simulate_devices


@pytest.fixture
def syncs():
    with simulate_devices() as recorded_syncs:
        yield recorded_syncs


def make_ones(device, *shape):
    return torch.ones(shape or (3, 3), device=device)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + make_ones("cpu"),
        lambda x: x @ make_ones("cuda:1"),
        lambda x: x * make_ones("cuda:1").sum(),
        lambda x: x[0].view(3, 1).data + torch.arange(3),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.zeros(())]),
        lambda x: torch._foreach_add_([x, x], [x, make_ones("cuda:1")]),
        lambda x: torch._foreach_mul([x, make_ones("cuda:1")], x.sum()),
        lambda x: make_ones("cpu")[x[0].long()],
        lambda x: nn.Linear(3, 3)(x),
    ],
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_mixed_devices_raise(operation, grad_mode, syncs):
    with grad_mode(), pytest.raises(RuntimeError, match="same device"):
        operation(make_ones("cuda"))


def test_mixed_devices_raise_in_backward_pass(syncs):
    y = make_ones("cuda").requires_grad_() * 2
    y.register_hook(lambda grad: grad * torch.ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        y.sum().backward()


def test_cpu_generator_and_numpy_conversion_raise(syncs):
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device="cuda", generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        make_ones("cuda").numpy()


@pytest.mark.parametrize(
    "operation",
    [
        lambda: make_ones("mps").double(),
        lambda: torch.zeros(3, dtype=torch.float64, device="mps"),
        lambda: make_ones("cpu").double().to("mps"),
        lambda: make_ones("mps").sum(dtype=torch.float64),
    ],
)
def test_float64_on_mps_raises(operation, syncs):
    assert make_ones("mps").cpu().double().to("mps", torch.float32).is_mps
    with pytest.raises(TypeError, match="float64"):
        operation()


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.arange(2)],
        lambda x: x[[0, 2]],
        lambda x: torch.equal(x, x),
        lambda x: torch.ones(3).to(x.device),
        lambda x: torch.ones(3).to(x),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.tensor(1.0, device=x.device),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.cuda.synchronize(),
    ],
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_sync_is_recorded_with_source_line(operation, grad_mode, syncs):
    with grad_mode():
        operation(make_ones("cuda"))
    assert len(syncs) == 1 and syncs[0].endswith(f"{__file__}:{operation.__code__.co_firstlineno}")


def test_asynchronous_operations_record_no_sync(syncs):
    x = torch.ones(3).to("cuda", non_blocking=True) * torch.tensor(2.0)
    x[:1] = 1
    y = x[torch.arange(2, device="cuda")].to("cuda:1")
    torch._foreach_add_([x, y], [x, y])
    assert not syncs
    assert (str(x.device), str(y.device), y.tolist()) == ("cuda:0", "cuda:1", [2, 4])


def test_parameters_keep_type_and_gradients_keep_device(syncs):
    with torch.device("cuda:0"):
        first_layer, second_layer = nn.Linear(3, 3), copy.deepcopy(nn.Linear(3, 3).to("cuda:1"))
    second_layer(first_layer(make_ones("cuda:0")).to("cuda:1"))[:, 1].sum().backward()
    assert type(first_layer.weight) is nn.Parameter
    assert [str(layer.weight.grad.device) for layer in (first_layer, second_layer)] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_autocast_is_per_device_type(device_type, syncs):
    with torch.autocast(device_type, torch.bfloat16):
        autocast_devices = [
            device for device in ("cpu", "cuda") if (make_ones(device) @ make_ones(device)).dtype == torch.bfloat16
        ]
    assert autocast_devices == [device_type]
