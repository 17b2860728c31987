"""GOLAModel: PEFT's LoRA tuner, with each factor split into crucial and redundant ranks."""

from types import SimpleNamespace
from typing import Any

import torch
from peft import LoraModel, PeftModel
from torch import Tensor, nn

from ..checkpoints.formats import upgrade_config, upgrade_state_dict
from ..config import UNKNOWN_CALIBRATION_ID, CalibrationExamples, GOLAConfig, SourceLoraWeights
from ..layers.weight import get_factors
from ..training.state import AdapterTrainingState
from ..utils import diffusers_format
from ..utils.distributed import validate_unsharded_base
from ..utils.internals import peft_internals
from ..utils.internals.bitsandbytes_internals import disable_repacking, set_repacking, validate_not_repacked
from ..utils.internals.peft_backports import StateDictHooksMixin, cast_adapter_dtype
from ..utils.key_names import FACTOR_KEY_PATTERN, get_saved_key, strip_model_wrappers
from ..utils.layer_roles import has_new_label_head
from ..utils.module_renames import build_name_resolver
from ..utils.target_parameters import validate_expert_orientation
from ..utils.tied_weights import has_tied_embeddings_flag, sync_tied_embeddings_flag, untie_weights
from . import saved_projectors
from .injection import inject_factors
from .layout import match_checkpoint_layout
from .loading import load_source_weights, retarget_config, validate_factor_keys, validate_layers
from .plain_state import convert_from_plain_state, convert_to_plain_state
from .repartition import plan_repartition
from .training_states import PROGRESS_KEY, create_training_state, get_training_state, list_adapter_states
from .transformers_loading import install_load_check, remove_load_check


class GOLAModel(LoraModel, StateDictHooksMixin):
    """The tuner that `get_peft_model` builds for a `GOLAConfig`.

    PEFT's own LoRA layers are kept, so merging, quantised bases, DoRA and mixed batches are PEFT's. Of a config
    from `from_lora`, `peft_config` keeps a copy without the weights.
    """

    _is_combining_adapters = False
    _untied_weights: tuple[tuple[nn.Module, nn.Parameter], ...] = ()
    _unrepacked_layers: tuple[nn.Module, ...] = ()

    def __init__(self, model: nn.Module, peft_config: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        is_wrapped = any(isinstance(module, PeftModel) for module in model.modules())
        if is_wrapped or peft_internals.get_adapted_layers(model, adapter_name):
            raise ValueError(
                "`model` already has an adapter, whose weights would be lost. To continue a loaded LoRA, use "
                "`config = gola_peft.from_lora(model)` and `get_peft_model(model.unload(), config)`. To add a second "
                "adapter, use `model.add_adapter` with a new name."
            )
        try:
            super().__init__(model, peft_config, adapter_name, *args, **kwargs)
        except BaseException:
            peft_internals.remove_adapter_config(model, adapter_name)
            raise

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config: GOLAConfig = self.peft_config[adapter_name]  # type: ignore[assignment]
        config.validate()
        user_config, source_weights = config, config.source_weights
        config = self._adapt_config(user_config, model)
        with peft_internals.roll_back_on_error(self):
            self.peft_config[adapter_name] = config
            super().inject_adapter(model, adapter_name, *args, **kwargs)
            layers = peft_internals.get_adapted_layers(model, adapter_name)
            _validate_injected_layers(config, layers)
            factors = [factor for name in layers for factor in inject_factors(layers[name], name, adapter_name, config)]
            if source_weights is None:
                has_untrained_head = not config.format_version and has_new_label_head(model)
            else:
                has_untrained_head = _load_source(model, adapter_name, config, source_weights)
            state = create_training_state(adapter_name, config, factors)
            state.has_untrained_head = has_untrained_head
            if source_weights is not None:
                state.source = source_weights.source
            elif config.format_version:
                upgrade_config(config)
                install_load_check(model, adapter_name)
            if user_config.calibration is not None or user_config.replay_buffer is not None:
                vars(model)["peft_config"] = self.peft_config  # as PEFT is about to do
                _calibrate_adapter(model, state, user_config)
            diffusers_format.override_adapter_saving(model)
            if not config.inference_mode:
                self._unrepacked_layers = (*self._unrepacked_layers, *disable_repacking(model.modules()))

    def _adapt_config(self, config: GOLAConfig, model: nn.Module) -> GOLAConfig:
        """Check the base model, and return the config in that model's module names, without weights and examples."""
        has_calibration = config.calibration is not None or config.replay_buffer is not None
        if has_calibration and config.source_weights is None and (config.layout or config.format_version):
            raise ValueError(
                "`calibration` and `replay_buffer` cannot be set in a saved adapter's config, whose weights are loaded "
                "later. Pass them to gola_peft.from_lora(path, ...) instead."
            )
        if config.layout or has_calibration or config.tokenizer is not None:
            config = config.copy_without_inputs()
        if self._is_combining_adapters:
            config.layout = config.crucial_ranks = config.num_groups = config.base_tensors = None
            config.calibration_ids = None
        is_new_adapter = config.layout is None and config.format_version is None
        if is_new_adapter and config.crucial_ranks:
            raise ValueError(
                f"crucial_ranks={config.crucial_ranks} would freeze untrained ranks. Start from a "
                "trained LoRA with gola_peft.from_lora(path), or leave crucial_ranks unset."
            )
        if is_new_adapter:
            config.calibration_ids = None
            peft_internals.target_fused_experts(config, model)
        validate_unsharded_base(model)
        if not config.inference_mode:
            validate_not_repacked(model.modules())
        if config.layout:
            retarget_config(config, model)
        return config

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        if autocast_adapter_dtype:
            cast_adapter_dtype(self.model, adapter_name)
        else:
            for layer in peft_internals.get_adapted_layers(self.model, adapter_name).values():
                peft_internals.move_adapter_to_base_layer(layer, adapter_name)

    def _check_target_module_compatiblity(self, peft_config: Any, model: nn.Module, target_name: str) -> None:
        peft_internals.validate_mamba_target(peft_config, model, target_name)

    def _check_merge_allowed(self) -> None:
        """Give tied layers weights of their own, or merging into one would change the other."""
        super()._check_merge_allowed()
        layers = (
            layer for name in self.peft_config for layer in peft_internals.get_adapted_layers(self.model, name).values()
        )
        base_layers = [layer.get_base_layer() for layer in layers]
        validate_not_repacked(base_layers)
        self._untied_weights = (*self._untied_weights, *untie_weights(self.model, base_layers))

    def unmerge_adapter(self) -> None:
        super().unmerge_adapter()
        for module, weight in self._untied_weights:
            module.weight = weight
        self._untied_weights = ()

    def _unload_and_optionally_merge(self, merge: bool = True, *args: Any, **kwargs: Any) -> Any:
        was_tied = has_tied_embeddings_flag(self.model)
        states = list_adapter_states(self.model, self.peft_config)
        super()._unload_and_optionally_merge(merge, *args, **kwargs)
        for state in states:
            state.discard_replay()
        set_repacking(self._unrepacked_layers)
        remove_load_check(self.model)
        diffusers_format.restore_adapter_saving(self.model)
        vars(self.model).pop("peft_config", None)  # older PEFT releases do neither this nor the next
        if merge:
            sync_tied_embeddings_flag(self.model)
        if was_tied and not has_tied_embeddings_flag(self.model):
            # Saving keeps one of several tied tensors, and loading would no longer restore the rest.
            untie_weights(self.model, [module for module in self.model.modules() if isinstance(module, nn.Embedding)])
        return self.model

    def delete_adapter(self, adapter_name: str) -> None:
        states = list_adapter_states(self.model, [adapter_name])
        super().delete_adapter(adapter_name)
        for state in states:
            state.discard_replay()

    def _generalized_task_arithmetic_weighted_adapter(
        self, combination_type: str, adapters: list[str], weights: list[float], target: Any, *args: Any
    ) -> Any:
        """These combinations add ranks by position, so each adapter's are restored to their source order."""
        reordered = SimpleNamespace(lora_A={}, lora_embedding_A={}, lora_embedding_B={}, scaling=target.scaling)
        for name in adapters:
            if factors := get_factors(target, name):
                for factor, container in zip(
                    factors, (reordered.lora_embedding_A, reordered.lora_embedding_B), strict=True
                ):
                    container[name] = factor.get_weight_in_source_order()
        return super()._generalized_task_arithmetic_weighted_adapter(
            combination_type, adapters, weights, reordered, *args
        )

    def add_weighted_adapter(
        self,
        adapters: list[str],
        weights: list[float],
        adapter_name: str,
        combination_type: Any = "svd",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Combine adapters as LoRA does. The result has no crucial ranks, since the combination mixes them."""
        layouts = [getattr(self.peft_config.get(name), "layout", None) or {} for name in adapters]
        adds_by_index = len(adapters) > 1 and combination_type != "cat" and not combination_type.endswith("svd")
        if adds_by_index and any(not layer["order"] for layout in layouts for layer in layout.values()):
            raise ValueError(
                f"combination_type={combination_type!r} adds ranks by position, and calibrating or repartitioning has "
                "changed what the positions mean. Use 'cat', or one of the 'svd' types."
            )
        self._is_combining_adapters = True
        try:
            super().add_weighted_adapter(adapters, weights, adapter_name, combination_type, *args, **kwargs)
        finally:
            self._is_combining_adapters = False

    @classmethod
    def _get_adapter_state_dict(  # type: ignore[override]
        cls, model: nn.Module, config: GOLAConfig, adapter_name: str, state_dict: dict[str, Tensor], **kwargs: Any
    ) -> dict[str, Tensor]:
        # LoraModel would shorten the names of DoRA's magnitudes, which transformers' load_adapter then misses.
        tensors = super(LoraModel, cls)._get_adapter_state_dict(model, config, adapter_name, state_dict, **kwargs)
        saved_projectors.remove_projectors(model, adapter_name, tensors)
        config.calibration_ids = list(get_training_state(model, adapter_name).calibration_ids) or None
        tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(PROGRESS_KEY) or tensor[:2].any()}
        base_tensors = set(config.base_tensors or ())
        tensors |= {key: tensor for key, tensor in state_dict.items() if strip_model_wrappers(key) in base_tensors}
        return (
            convert_to_plain_state(model, adapter_name, tensors)
            if diffusers_format.saves_plain_lora(model)
            else tensors
        )

    @classmethod
    def _remap_adapter_state_dict_for_load(  # type: ignore[override]
        cls, model: nn.Module, config: GOLAConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Resolve renamed modules, and raise for factors that do not fit, where PEFT would only warn."""
        base_model = model.get_base_model() if isinstance(model, PeftModel) else model
        remove_load_check(base_model)
        resolve_name = build_name_resolver(base_model)
        state_dict = {
            key.replace(strip_model_wrappers(key), resolve_name(strip_model_wrappers(key))): tensor
            for key, tensor in state_dict.items()
        }
        if diffusers_format.saves_plain_lora(model):
            state_dict = convert_from_plain_state(model, adapter_name, state_dict)
        state_dict = upgrade_state_dict(state_dict)
        projectors = saved_projectors.extract_projectors(model, adapter_name, state_dict)
        tensors = {
            name: tensor
            for key, tensor in state_dict.items()
            if FACTOR_KEY_PATTERN.fullmatch(name := get_saved_key(key))
        }
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(PROGRESS_KEY)}
        validate_factor_keys(tensors.keys(), model, adapter_name)
        match_checkpoint_layout(model, adapter_name, tensors)
        for factor, projector in projectors.items():
            factor.load_projector(projector)
        return super()._remap_adapter_state_dict_for_load(model, config, adapter_name, state_dict)


def _validate_injected_layers(config: GOLAConfig, layers: dict[str, Any]) -> None:
    if getattr(config, "target_modules_to_tie", None):
        raise ValueError("GOLA does not support `ensure_weight_tying` for targeted embeddings. Leave it unset.")
    peft_internals.validate_attention_scaling(layers)
    validate_expert_orientation(config, layers)
    if config.layout:
        validate_layers(config, layers)


def _load_source(model: nn.Module, adapter_name: str, config: GOLAConfig, source_weights: SourceLoraWeights) -> bool:
    """Load the weights from `from_lora`. Return whether a saved module that will train got none."""
    cast_adapter_dtype(model, adapter_name)  # first, or a half-precision base would round the LoRA
    has_untrained_head = load_source_weights(source_weights, config, model, adapter_name)
    for layer in peft_internals.get_adapted_layers(model, adapter_name).values():
        a, _ = get_factors(layer, adapter_name)
        base_weight = next(layer.get_base_layer().parameters(), a.redundant)
        if not base_weight.is_meta and base_weight.device != a.redundant.device:
            peft_internals.move_adapter_to_base_layer(layer, adapter_name)
    return has_untrained_head


def _calibrate_adapter(model: nn.Module, state: AdapterTrainingState, config: GOLAConfig) -> None:
    """Apply the `calibration` and the `replay_buffer` of the user's config."""
    if any(factor.redundant.is_meta for factor in state.factors):
        raise ValueError("A model without weights cannot be calibrated. Load the base's weights in every process.")
    examples = config.calibration.examples if isinstance(config.calibration, CalibrationExamples) else None
    cast_adapter_dtype(model, state.adapter_name)  # as PEFT is about to do
    if examples is not None or config.replay_buffer is not None:
        with peft_internals.use_adapter(model, state.adapter_name), torch.inference_mode(False):  # if another is active
            plan_repartition(model, state, examples, config.tokenizer, config.replay_buffer).apply()
    if config.calibration is not None and examples is None:  # the config was pickled, so training must raise
        state.calibration_ids.append(UNKNOWN_CALIBRATION_ID)
