"""Run the pipeline inside a DeepSpeed engine's step."""

from collections.abc import Callable
from typing import Any

from ..training.backends import DeepSpeedZeroBackend
from ..training.pipeline import OptimizerStepPipeline, find_updated_adapters
from ..training.replicas import DeepSpeedReplicas
from ..training.state import list_registered_states
from ..utils.internals.deepspeed_internals import ENGINE_STEP_METHOD
from ..utils.patching import Uninstall, override_attributes, wrap_method


def patch_engine_step() -> Uninstall:
    from deepspeed import DeepSpeedEngine

    return wrap_method(DeepSpeedEngine, ENGINE_STEP_METHOD, _take_engine_step)


def _take_engine_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    modules = set(engine.module.modules())
    states = [state for state in list_registered_states() if not modules.isdisjoint(state.factors)]
    if not states:
        return original(engine, *args, **kwargs)
    replicas = DeepSpeedReplicas(engine.data_parallel_group)
    with override_attributes([(state.runtime, "replicas", replicas) for state in states]):
        backend = DeepSpeedZeroBackend(engine.optimizer)
        if not (factor_indices := find_updated_adapters(states, backend.parameter_ids)):
            return original(engine, *args, **kwargs)  # without ZeRO, torch's hooks see the step
        pipeline = OptimizerStepPipeline(backend, factor_indices)
        pipeline.before_step()
        result = original(engine, *args, **kwargs)
        pipeline.after_step()
        return result
