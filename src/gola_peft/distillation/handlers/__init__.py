"""One `OutputHandler` for each type of model output. Every module in this package is imported, which registers it."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
