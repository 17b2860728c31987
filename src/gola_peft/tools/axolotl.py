"""Axolotl's plugin, found through an entry point. It continues `lora_model_dir` if the config has a `gola` section."""

from pathlib import Path
from typing import Any

from axolotl import loaders
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from ..checkpoints.files import CONFIG_NAME
from .loading import continue_adapter, is_gola_adapter


class GOLAArgs(BaseModel):
    gola: dict[str, Any] | None = None  # the arguments of `continue_adapter`


class GOLAPlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.GOLAArgs"

    def register(self, cfg: dict[str, Any]) -> None:
        if cfg.get("merge_lora"):
            directory = cfg.get("lora_model_dir") or cfg.get("output_dir") or "."
            if Path(directory, CONFIG_NAME).is_file() and is_gola_adapter(directory):
                raise ValueError(f"Axolotl's merge would omit a GOLA adapter. Use `gola-peft merge {directory} DST`.")
        elif "gola" in cfg:
            if cfg.get("adapter") not in ("lora", "qlora") or not cfg.get("lora_model_dir"):
                raise ValueError("`gola` continues a LoRA. Set `adapter` to lora or qlora, and set `lora_model_dir`.")
            if cfg.get("rl") or cfg.get("relora"):
                raise ValueError("`gola` does not support `rl` or `relora`, for which Axolotl rebuilds the adapter.")
            cfg["gola"] = cfg["gola"] or {}
            for kernel in ("mlp", "qkv", "o", "embedding"):  # GOLA's layers have a fast path of their own
                cfg[f"lora_{kernel}_kernel"] = cfg.get(f"lora_{kernel}_kernel") or False

    # Axolotl quantises the base only for its own adapter types, and asks plugins to load only other types. So the
    # type is "gola" only while the adapter loads.

    def pre_lora_load(self, cfg: Any, model: Any) -> None:
        if cfg.gola is not None and not (cfg.inference or cfg.merge_lora):
            self.adapter_type, cfg.adapter = cfg.adapter, "gola"

    def load_adapter(self, model: Any, cfg: Any, inference: bool = False, config_only: bool = False) -> Any:
        if cfg.adapter != "gola":
            return None
        cfg.adapter = self.adapter_type
        tokenizer = None if cfg.is_multimodal else loaders.load_tokenizer(cfg)
        model = continue_adapter(model, cfg.lora_model_dir, **{"tokenizer": tokenizer, **cfg.gola})
        return model, model.peft_config["default"]
