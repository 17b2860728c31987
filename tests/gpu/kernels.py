"""The dispatcher level of the simulated GPU: device tracking, device checks and synchronisation recording."""

import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

HOST = torch.device("cpu")
ANY_DEVICE = "anywhere"  # for tensors that torch's backward formulas create without a device

_COPY_OPS = {"copy_", "_foreach_copy_"}
_INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SYNCHRONIZING_OPS = {
    "_linalg_check_errors",
    "_linalg_eigh",
    "_linalg_svd",
}  # untagged, but read a status code
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_METADATA_OPS = {"set_", "_has_compatible_shallow_copy_type", "is_same_size", "is_set_to"}
_INTERNAL_PATHS = (str(Path(torch.__file__).parent), __file__, str(Path(__file__).with_name("simulator.py")))


def get_simulated_device(tensor):
    """Read the device from the tensor's storage, which views and `.data` share."""
    if tensor.is_meta or not torch._C._has_storage(tensor):
        return HOST
    return getattr(tensor.untyped_storage(), "simulated_device", HOST)


def set_simulated_device(tensor, device):
    if tensor.dtype == torch.float64 and device != ANY_DEVICE and device.type == "mps":
        raise TypeError("MPS has no float64.")
    if not tensor.is_meta and torch._C._has_storage(tensor):
        tensor.untyped_storage().simulated_device = device
    return tensor


def iterate_tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from iterate_tensors(value)


class DeviceDispatchMode(TorchDispatchMode):
    """Intercepts every ATen operation to reject mixed devices, set result devices and record synchronisations."""

    def __init__(self):
        super().__init__()
        self.syncs = []
        self.default_device = HOST  # for operations without tensor inputs

    def record_sync(self, cause):
        frames = traceback.walk_stack(None)
        frame, line_number = next(
            entry for entry in frames if not entry[0].f_code.co_filename.startswith(_INTERNAL_PATHS)
        )
        self.syncs.append(f"{cause} at {frame.f_code.co_filename}:{line_number}")

    def record_copy(self, tensor, destination, non_blocking):
        source = get_simulated_device(tensor)
        if ANY_DEVICE in (source, destination) or source == destination or not tensor.numel():
            return
        if destination == HOST:
            self.record_sync("a copy to the host")
        elif source == HOST and not non_blocking:
            self.record_sync("a blocking copy to the device")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op_name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if op_name in _METADATA_OPS:
                return func(*args, **kwargs)
            if torch.is_inference_mode_enabled():  # composite operations arrive undecomposed
                with self:
                    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                        return result
            if op_name.startswith("_foreach_"):  # each list index has its own device
                argument_lists = [
                    [argument[index] if isinstance(argument, list) and argument else argument for argument in args]
                    for index in range(len(args[0]))
                ]
                devices = [self._resolve_device(func, op_name, arguments, kwargs) for arguments in argument_lists]
                result = func(*args, **kwargs)
                for tensor, device in zip(result or (), devices, strict=False):
                    set_simulated_device(tensor, device)
                return result
            device = self._resolve_device(func, op_name, args, kwargs)
            result = func(*args, **kwargs)
            for tensor in iterate_tensors([result]):
                set_simulated_device(tensor, device)
            return result

    def _resolve_device(self, func, op_name, args, kwargs):
        """Return the device that this operation runs on."""
        tensors = list(iterate_tensors([*args, *kwargs.values()]))
        if op_name in _COPY_OPS:
            destination, source = map(get_simulated_device, tensors)
            self.record_copy(tensors[1], destination, any(args[2:]) or kwargs.get("non_blocking"))
            return source if destination == ANY_DEVICE else destination
        tensor_devices = [get_simulated_device(tensor) for tensor in tensors]
        devices = set(tensor_devices) - {HOST, ANY_DEVICE}
        if not tensors:
            devices = {self.default_device} - {HOST, ANY_DEVICE}
        if not devices:
            return self.default_device if not tensors else ANY_DEVICE if ANY_DEVICE in tensor_devices else HOST

        indices = list(iterate_tensors(args[1])) if op_name in _INDEXING_OPS else []
        outputs = [args[0]] if op_name.endswith("_") else [kwargs.get("out")]
        host_tensors = [
            tensor for tensor, tensor_device in zip(tensors, tensor_devices, strict=True) if tensor_device == HOST
        ]
        # Scalars and indices may be on the host. Indices are then copied to the device.
        host_scalars = [
            entry for entry in host_tensors if not (entry.ndim or op_name == "stack" or _is_in(entry, outputs))
        ]
        misplaced_tensors = [entry for entry in host_tensors if not _is_in(entry, [*host_scalars, *indices])]
        if len(devices) > 1 or misplaced_tensors:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {tensor_devices}.")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a generator on the device, but {func} got the host's.")
        if op_name == "_int_mm" and (len(args[0]) <= 16 or any(size % 8 for size in args[1].shape)):
            raise RuntimeError("On CUDA, _int_mm needs over 16 rows, and widths that are multiples of 8.")

        if op_name in _INDEXING_OPS:
            if host_tensors:
                self.record_sync("a blocking copy to the device")
            elif any(index.dtype == torch.bool for index in indices):
                self.record_sync("indexing by a mask")
        elif op_name in _SYNCHRONIZING_OPS or (
            _SYNCHRONIZING_TAGS.intersection(func.tags) and not kwargs.get("output_size")
        ):
            self.record_sync(op_name)
        return devices.pop()


def _is_in(tensor, candidates):
    return any(tensor is candidate for candidate in candidates)
