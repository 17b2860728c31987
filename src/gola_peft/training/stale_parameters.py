"""Parameters that a repartition replaced. An optimizer that still holds one would train nothing."""

import weakref

from torch import Tensor

_stale_parameters: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def mark_parameter_stale(parameter: Tensor) -> None:
    _stale_parameters[id(parameter)] = parameter


def validate_no_stale_parameters(parameter_ids: set[int]) -> None:
    if stale_ids := parameter_ids.intersection(_stale_parameters):
        raise RuntimeError(
            f"This optimizer holds {len(stale_ids)} parameters that were replaced when the GOLA adapter was "
            "repartitioned, so it would train nothing. Make a new optimizer, or call "
            "repartition(model, optimizer=optimizer)."
        )
