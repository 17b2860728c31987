"""A tensor subclass that raises on a write, for copies that look like parameters."""

from typing import Any

import torch
from torch import Tensor

from ..utils.internals.torch_internals import disable_torch_function, is_alias_of, tree_leaves, tree_map_only

_WRITING_METHODS = ("__set__", "__setitem__")


def make_read_only(weight: Tensor) -> Tensor:
    return weight if torch.compiler.is_compiling() or type(weight) is not Tensor else weight.as_subclass(ReadOnlyTensor)


class ReadOnlyTensor(Tensor):
    """A factor's concatenated ranks. They are a copy, so a write to them or to a view raises instead of being lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, attribute = func.__name__.partition(".")[0], getattr(getattr(func, "__self__", None), "__name__", None)
        if (name, attribute) == ("__set__", "requires_grad"):
            return None  # PEFT restores the flag that it has just read
        destinations = [kwargs.get("out")]
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name in _WRITING_METHODS or kwargs.get("inplace"):
            destinations.append(args[0] if args else kwargs.get("tensor"))
        if any(isinstance(tensor, cls) for tensor in tree_leaves(destinations)):
            raise RuntimeError(
                f"`{name}` writes to a GOLA factor's `weight`, which is a copy of its ranks, so the write would be "
                "lost. Write to the factor's `redundant` or `crucial` parameter."
            )
        sources = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, cls)]

        def protect_view(tensor: Any) -> Any:
            is_view = type(tensor) is Tensor and any(is_alias_of(tensor, source) for source in sources)
            return tensor.as_subclass(cls) if is_view else tensor

        with disable_torch_function():
            result = func(*args, **kwargs)
            if name in ("numpy", "__array__"):
                result.setflags(write=False)
            if type(result) is tuple:  # from split, chunk or unbind
                return tree_map_only(Tensor, protect_view, result)
            return protect_view(result)
