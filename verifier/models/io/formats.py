"""A model's prompt format, from its name and the flags that change it."""

from pathlib import Path

from verifier.data.render.config import FormatConfig
from verifier.data.render.prompt_format import PromptFormat
from verifier.models.io.folders import find_model
from verifier.runtime.errors import UserError


def load_format(folder: Path, config: FormatConfig, system_prompt: str | None = None) -> PromptFormat | None:
    """None if there is no tokenizer, as a model may read ids alone."""
    tokenizer = find_model(config.tokenizer_path, weights=False) if config.tokenizer_path else None
    return PromptFormat.load(
        folder, tokenizer, system_prompt, config.prompt_suffix, config.chat_template_kwargs, config.chat_template
    )


def require_format(name: str, config: FormatConfig | None = None, system_prompt: str | None = None) -> PromptFormat:
    """Of a folder or a hub name, whose weights are not fetched."""
    if prompt_format := load_format(find_model(name, weights=False), config or FormatConfig(), system_prompt):
        return prompt_format
    raise UserError(f"{name} has no tokenizer")
