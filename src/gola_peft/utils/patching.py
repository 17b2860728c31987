"""Reversible changes to other libraries' functions and objects."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

Uninstall = Callable[[], None]
AttributeOverride = tuple[Any, str, Any]  # an object, an attribute's name, and its temporary value

_MISSING = object()


@contextmanager
def override_attributes(overrides: list[AttributeOverride]) -> Iterator[None]:
    """Set entries of the objects' `__dict__`, and restore them on exit."""
    originals: list[tuple[Any, str, Any]] = [
        (vars(owner), name, vars(owner).get(name, _MISSING)) for owner, name, _ in overrides
    ]
    for owner, name, value in overrides:
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, value in originals:
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Uninstall:
    """Make calls of the class's or module's function `name` go to `wrapper(original, *args, **kwargs)`."""
    descriptor, original = vars(owner)[name], getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, staticmethod(call_wrapper) if isinstance(descriptor, staticmethod) else call_wrapper)
    return functools.partial(setattr, owner, name, descriptor)


def intercept_function(function: Any, wrapper: Callable[..., Any]) -> Uninstall:
    """Make calls of `function` go to `wrapper(original, **arguments)`, with every argument passed by name.

    The function object itself changes, because users and trainers may have imported it by name already.
    """
    code, keyword_defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    signature = inspect.signature(original)

    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return wrapper(original, **call.arguments)

    def forward_call(*args: Any, _call_wrapper: Any, **kwargs: Any) -> Any:
        return _call_wrapper(*args, **kwargs)

    def restore_function() -> None:
        function.__code__, function.__kwdefaults__ = code, keyword_defaults
        del function.__wrapped__

    function.__code__, function.__kwdefaults__ = forward_call.__code__, {"_call_wrapper": call_wrapper}
    function.__wrapped__ = original
    return restore_function


def combine_uninstallers(*uninstallers: Uninstall) -> Uninstall:
    def uninstall_all() -> None:
        for uninstall in reversed(uninstallers):
            uninstall()

    return uninstall_all
