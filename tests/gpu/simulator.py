"""A simulated GPU, in pure Python.

Within `simulate_devices()`, tensors can be on `cuda:N` or `mps`. They remain CPU tensors, but report that device
and follow its rules. `kernels.py` enforces those in the dispatcher; this module intercepts Python-level calls.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

from .kernels import ANY_DEVICE, HOST, DeviceDispatchMode, get_simulated_device, iterate_tensors, set_simulated_device

_DEVICE_PROPERTIES = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cpu.__get__: lambda device: False,
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",
    Tensor.is_mps.__get__: lambda device: device.type == "mps",
    Tensor.get_device: lambda device: device.index,
}
_DATA_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


def _parse_device(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else torch.device(device.type)


class _DeviceTransfer(torch.autograd.Function):
    """A copy to another device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, device):
        ctx.source = get_simulated_device(tensor)
        return set_simulated_device(tensor.clone(), device)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.source), None


class DeviceFunctionMode(TorchFunctionMode):
    """Intercepts every Python-level torch call, and replaces its device argument with the CPU."""

    def __init__(self, dispatch_mode):
        super().__init__()
        self.dispatch_mode = dispatch_mode

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        tensor_devices = (get_simulated_device(tensor) for tensor in iterate_tensors([*args, *kwargs.values()]))
        device = next(
            (tensor_device for tensor_device in tensor_devices if tensor_device not in (HOST, ANY_DEVICE)), HOST
        )
        if func in _DEVICE_PROPERTIES:
            return func(*args) if device == HOST else _DEVICE_PROPERTIES[func](device)
        if func is Tensor.to:
            return self._move_tensor(*args, **kwargs)
        if func is Tensor.type_as:
            return self._move_tensor(*args)
        if func is Tensor.cpu:
            return self._move_tensor(args[0], HOST, **kwargs)
        if func is Tensor.cuda:
            return self._move_tensor(args[0], args[1] if args[1:] else kwargs.pop("device", None) or "cuda", **kwargs)
        if func is Tensor.pin_memory:
            return args[0].clone()
        if device != HOST:
            if func in (Tensor.numpy, Tensor.__array__):
                raise TypeError(f"Cannot convert a tensor on {device} to numpy. Use Tensor.cpu() first.")
            if func is Tensor.tolist:
                self.dispatch_mode.record_sync("tolist")
            if func is Tensor.__deepcopy__:  # copies the storage without its attributes
                with torch._C._DisableTorchDispatch():
                    return set_simulated_device(func(*args, **kwargs), device)

        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is None and _device.CURRENT_DEVICE and func in _device._device_constructors():
            kwargs["device"] = _device.CURRENT_DEVICE  # within `with torch.device(...)`
        requested_device = None if kwargs.get("device") is None else _parse_device(kwargs["device"])
        if requested_device is not None and requested_device.type != "meta":
            kwargs["device"], device = HOST, requested_device
        if func in _DATA_CONSTRUCTORS and not (requested_device and requested_device.type == "meta"):
            return self._move_tensor(func(*args, **kwargs), device)
        with self._use_device(device):
            result = func(*args, **kwargs)
        return (
            set_simulated_device(result, device)
            if requested_device is not None and isinstance(result, Tensor)
            else result
        )

    def _move_tensor(self, tensor, *args, **kwargs):
        args, device = list(args), kwargs.pop("device", None)
        if args and isinstance(args[0], Tensor) and not args[0].is_meta:
            device, args[0] = get_simulated_device(args[0]), args[0].dtype
        elif args and (args[0] is None or isinstance(args[0], str | int | torch.device)):
            device = args.pop(0)
        source = get_simulated_device(tensor)
        device = source if device in (None, ANY_DEVICE) else _parse_device(device)
        if device != ANY_DEVICE and device.type == "meta":
            return tensor.to(device, *args, **kwargs)
        if args and args[0] is None:
            args[0] = tensor.dtype
        result = tensor.to(HOST, *args, **kwargs) if tensor.is_meta and device != source else tensor.to(*args, **kwargs)
        if device == source:
            return result
        self.dispatch_mode.record_copy(result, device, kwargs.get("non_blocking") or any(args[1:2]))
        return _DeviceTransfer.apply(result, device)

    @contextmanager
    def _use_device(self, device):
        """Create temporary tensors on `device`, and apply its autocast state instead of the CPU's."""
        previous_state = (
            self.dispatch_mode.default_device,
            torch.is_autocast_enabled("cpu"),
            torch.get_autocast_dtype("cpu"),
        )
        device_type = "cpu" if device == ANY_DEVICE else device.type
        self._set_device_state(device, torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type))
        try:
            yield
        finally:
            self._set_device_state(*previous_state)

    def _set_device_state(self, default_device, autocast, dtype):
        self.dispatch_mode.default_device = default_device
        torch.set_autocast_enabled("cpu", autocast)
        torch.set_autocast_dtype("cpu", dtype)

    def wrap_backward(self, run_backward):
        """Re-enter this mode for Python code in the backward pass, since torch suspends it during a handled call."""

        def backward(*args, **kwargs):
            with self._use_device(ANY_DEVICE), self:
                return run_backward(*args, **kwargs)

        return backward


def _group_by_device_and_dtype(tensor_lists, with_indices):
    """Group tensors for optimizers and clipping. The C++ implementation would see only CPU tensors."""
    groups = defaultdict(lambda: ([[] for _ in tensor_lists], []))
    for index, first_tensor in enumerate(tensor_lists[0]):
        group_lists, indices = groups[first_tensor.device, first_tensor.dtype]
        for group_list, tensors in zip(group_lists, tensor_lists, strict=True):
            group_list.extend(tensors[index : index + 1])
        indices.extend([index] * with_indices)
    return dict(groups)


@contextmanager
def simulate_devices():
    """Simulate devices within the block, and yield a list with one entry per host-device synchronisation.

    `torch.cuda.is_available()` is not patched, because other libraries cache its result.
    """
    dispatch_mode = DeviceDispatchMode()
    function_mode = DeviceFunctionMode(dispatch_mode)
    replacements = {
        "torch.autograd._engine_run_backward": function_mode.wrap_backward(torch.autograd._engine_run_backward),
        "torch._C._group_tensors_by_device_and_dtype": _group_by_device_and_dtype,
        "torch.accelerator.synchronize": lambda device=None: dispatch_mode.record_sync("synchronize"),
        "torch.Event": lambda *_, **__: Mock(synchronize=lambda: dispatch_mode.record_sync("an event")),
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.device": type("device", (nullcontext,), {}),
    }
    for device_type in ("cuda", "mps"):  # simulated devices use the CPU generator
        replacements |= {
            f"torch.{device_type}.synchronize": replacements["torch.accelerator.synchronize"],
            f"torch.{device_type}.get_rng_state": lambda device=None: torch.get_rng_state(),
            f"torch.{device_type}.set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        # Checkpointing compares devices too, but reads them first where this mode is suspended.
        stack.enter_context(patch.dict(_allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)))
        with dispatch_mode, function_mode:
            yield dispatch_mode.syncs
