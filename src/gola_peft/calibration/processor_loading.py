"""Load the tokenizer or processor of an adapter. Each part that the adapter lacks comes from its base."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import has_file

from ..config import HubLocation
from ..utils.internals.transformers_internals import find_model_file

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def load_processor(transformers_model: Any, source: Path | HubLocation | None) -> Any:
    """Return a processor for a multimodal model that has one, and otherwise a tokenizer.

    Args:
        source: Where the adapter was loaded from, or None.
    """
    if isinstance(source, Path) and not source.exists():
        raise FileNotFoundError(f"{source}, which may have held the LoRA's tokenizer, is gone. Pass `tokenizer=`.")
    adapter = HubLocation(str(source), "", None) if isinstance(source, Path) else source
    base_name = getattr(transformers_model, "name_or_path", "")
    base = HubLocation(base_name, "", None) if base_name else None
    is_multimodal = transformers_model is not None and (
        transformers_model.main_input_name != "input_ids"
        or any(hasattr(transformers_model.config, name) for name in ("vision_config", "audio_config"))
    )
    errors: list[Exception] = []

    def load_from(auto_class: Any, location: HubLocation | None) -> Any:
        if location is None:
            return None
        name, subfolder, revision = location
        options = {key: value for key, value in (("subfolder", subfolder), ("revision", revision)) if value}
        try:
            loaded = auto_class.from_pretrained(name, **options)
        except (OSError, ValueError, ImportError) as error:
            errors.append(error)
            return None
        # Without vocabulary files, transformers builds a tokenizer that has only special tokens.
        is_empty = hasattr(loaded, "all_special_tokens") and len(loaded) <= len(loaded.all_special_tokens)
        return None if is_empty else loaded

    if is_multimodal and _has_any_file(adapter, _PROCESSOR_FILES):
        processor = load_from(transformers.AutoProcessor, adapter)
    else:
        processor = None
    if processor is None and _has_any_file(adapter, _TOKENIZER_FILES):
        processor = load_from(transformers.AutoTokenizer, adapter)
        if errors and _has_any_file(adapter, ("tokenizer.json",)) and processor is None:
            raise ValueError(f"The tokenizer in '{source}' cannot be loaded. Pass `tokenizer=`.") from errors[-1]

    template = getattr(processor, "chat_template", None) or _read_chat_template(adapter)
    is_tokenizer = isinstance(processor, transformers.PreTrainedTokenizerBase)
    if processor is None or not template or (is_multimodal and is_tokenizer):
        inherited = load_from(transformers.AutoProcessor, base) if is_multimodal else None
        inherited = load_from(transformers.AutoTokenizer, base) if inherited is None else inherited
        template = template or getattr(inherited, "chat_template", None)
        if is_tokenizer and hasattr(inherited, "tokenizer"):
            inherited.tokenizer, processor = processor, inherited
        elif processor is None:
            processor = inherited
    if processor is None:
        locations = " or ".join(f"'{location[0]}'" for location in (adapter, base) if location) or "the model"
        raise ValueError(
            f"These examples need a tokenizer or processor, and none could be loaded from {locations}. Pass "
            "`tokenizer=`."
        ) from (errors[-1] if errors else None)
    if template:
        processor.chat_template = template
    return processor


def _has_any_file(location: HubLocation | None, file_names: tuple[str, ...]) -> bool:
    if location is None:
        return False
    name, subfolder, revision = location
    return any(has_file(name, Path(subfolder, file_name).as_posix(), revision) for file_name in file_names)


def _read_chat_template(location: HubLocation | None) -> str | dict[str, str] | None:
    """Return the chat template at `location`, or its templates by name if it has several."""
    if location is None:
        return None
    name, subfolder, revision = location
    for file_name in _TEMPLATE_FILES:
        if not _has_any_file(location, (file_name,)):
            continue
        path = Path(str(find_model_file(name, Path(subfolder, file_name).as_posix(), revision)))
        if path.suffix == ".jinja":
            paths = {other.stem: other for other in path.parent.glob("additional_chat_templates/*.jinja")}
            templates = {key: other.read_text("utf-8") for key, other in (paths | {"default": path}).items()}
            return templates if paths else templates["default"]
        if template := json.loads(path.read_text("utf-8")).get("chat_template"):
            return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template
    return None
