"""The flags that say how text becomes token ids, which training, scoring and sampling share."""

from dataclasses import dataclass
from typing import Annotated

from verifier.runtime.flags import Decides

FORMAT = Decides("prompt format")


@dataclass(frozen=True, kw_only=True)
class FormatConfig:
    tokenizer_path: Annotated[str | None, FORMAT] = None
    """The tokenizer, where it cannot be found from the model or the policy."""
    prompt_suffix: Annotated[str | None, FORMAT] = None
    """Added to each prompt's last user message, unless the prompt is rendered or ids. By default the model's."""
    chat_template: Annotated[str | None, FORMAT] = None
    """A Jinja file in place of the model's chat template, or chatml for one that writes tool calls and reasoning."""
    chat_template_kwargs: Annotated[str | None, FORMAT] = None
    """The chat template's variables as JSON, such as '{"enable_thinking": false}'. By default the model's."""
