"""Describe an adapter and how to load it in its model card, and preserve the rest of the card."""

import json
import os
import re
from pathlib import Path, PureWindowsPath

from huggingface_hub import RepoCard
from peft.utils import CONFIG_NAME
from yaml import YAMLError

MODEL_CARD_NAME = "README.md"

_SECTION_START, _SECTION_END = "<!-- gola_peft: this section is rewritten at each save -->", "<!-- gola_peft: end -->"
_SECTION_PATTERN = re.compile(f"{re.escape(_SECTION_START)}.*?{re.escape(_SECTION_END)}", re.S)
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BASE_TAG_PREFIX = "base_model:adapter:"
_LOADING_SNIPPETS = {
    "peft": "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, {})",
    "sentence_transformers": "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({})",
    "diffusers": "pipeline.load_lora_weights({})",
}


def get_public_name(source: str | os.PathLike[str]) -> str:
    """Return a Hub id as it is, and of a path only its last part."""
    if isinstance(source, str) and _HUB_ID_PATTERN.fullmatch(source) and not os.path.lexists(source):
        return source
    return PureWindowsPath(os.path.abspath(source)).name  # noqa: PTH100 - a link keeps its name


def write_model_card(
    directory: str | os.PathLike[str], base: str | None, source: str | None, adapter_format: str = "gola"
) -> None:
    """Add the `gola` tag and our section to the README of an adapter in the form "gola", "lora" or "diffusers"."""
    path = Path(directory, MODEL_CARD_NAME)
    card = _parse_card(path.read_text("utf-8-sig", "surrogateescape") if path.exists() else "")
    tags = card.data.get("tags") or []
    tags = [tag for tag in (tags if isinstance(tags, list) else [tags]) if not _is_absolute_path(tag)]
    card.data["tags"] = tags if "gola" in tags else [*tags, "gola"]
    card.data["library_name"] = card.data.get("library_name") or (
        "diffusers" if adapter_format == "diffusers" else "peft"
    )
    if _is_absolute_path(card.data.get("base_model")):  # PEFT writes the path there, and the Hub refuses one
        card.data.pop("base_model")
    base = base and get_public_name(base)
    if base and _HUB_ID_PATTERN.fullmatch(base) and not card.data.get("base_model"):
        card.data["base_model"] = base
    library = "diffusers" if adapter_format == "diffusers" else "peft"
    if Path(directory, "modules.json").exists():
        library = "sentence_transformers"
    section = _render_section(base, source, adapter_format != "gola", _LOADING_SNIPPETS[library])
    text, replacement_count = _SECTION_PATTERN.subn(lambda _: section, card.text)
    card.text = text if replacement_count else f"\n{section}\n\n{text.lstrip()}"
    temporary_path = path.with_name(f".{MODEL_CARD_NAME}.{os.getpid()}")
    try:
        temporary_path.write_text(card.content, "utf-8", "surrogateescape")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def restore_model_card(directory: str | os.PathLike[str]) -> None:
    """Write our section again if the directory holds a GOLA adapter. Another library may have overwritten it."""
    try:
        settings = json.loads(Path(directory, CONFIG_NAME).read_bytes())
    except (OSError, ValueError):
        return
    if isinstance(settings, dict) and settings.get("peft_type") == "GOLA":
        write_model_card(directory, settings.get("base_model_name_or_path"), settings.get("source_lora"))


def _parse_card(content: str) -> RepoCard:
    if content.lstrip().startswith("---"):
        try:
            return RepoCard(content)
        except (YAMLError, ValueError, TypeError):
            pass  # not metadata, so it stays as text
    return RepoCard(f"---\n{{}}\n---\n{content}")


def _is_absolute_path(value: object) -> bool:
    return isinstance(value, str) and bool(PureWindowsPath(value.removeprefix(_BASE_TAG_PREFIX)).root)


def _render_section(base: str | None, source: str | None, is_exported: bool, loading_snippet: str) -> str:
    lines = [
        _SECTION_START,
        "## LoRA adapter, trained with GOLA" if is_exported else "## GOLA adapter",
        "",
        "This is a plain LoRA, exported by `gola_peft`. Loading it does not need that package."
        if is_exported
        else "This adapter uses Group Orthogonal Low-Rank Adaptation. Loading it needs the `gola-peft` package.",
        "",
        *([f"- Base model: `{base}`"] if base else []),
        *([f"- Continues the LoRA: `{source}`"] if source else []),
        "",
        "```python",
        *([] if is_exported else ["import gola_peft  # registers GOLA with PEFT"]),
        loading_snippet.format('"its directory or Hub id"'),
        "```",
        _SECTION_END,
    ]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))
