"""`Scorer`: a value model in this process."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from verifier.data.example import Truncation
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras, Score, Scoring
from verifier.inference.config import Overlong, Precision, ScorerConfig
from verifier.inference.encoder import Encoder
from verifier.inference.engine import Engine, load_engine
from verifier.models.attention.kernel_names import KernelName
from verifier.runtime.errors import UserError
from verifier.runtime.flags import NOT_NEGATIVE
from verifier.runtime.hardware import choose_device


class Scorer(Scoring):
    """Scores roll-outs, computing each prefix that they share once. Several threads may call one scorer."""

    def __init__(self, encoder: Encoder, engine: Engine) -> None:
        """Use `from_pretrained`."""
        self._encoder, self._engine = encoder, engine
        self.prompt_format = encoder.prompt_format

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        *,
        tokenizer_path: str | Path | None = None,
        max_length: int | None = None,
        overlong: Overlong = "refuse",
        calibrated: bool = False,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        micro_batch_tokens: int | None = None,
        cache_gib: float = 1.0,
        prompt_suffix: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        attention_kernel: KernelName = "auto",
        truncation: Truncation | None = None,
        chat_template: str | Path | None = None,
    ) -> "Scorer":
        """Load a model folder, a hub name, or a run folder's best checkpoint.

        `cache_gib` caps the keys and values that are kept between calls; the other options are `verifier score`'s.
        """
        NOT_NEGATIVE.check("cache_gib", cache_gib)
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise UserError("chat_template_kwargs must be a dict")
        config = ScorerConfig(
            tokenizer_path=str(tokenizer_path) if tokenizer_path else None,
            max_length=max_length,
            overlong=overlong,
            calibrated=calibrated,
            precision=precision,
            micro_batch_tokens=micro_batch_tokens,
            attention_kernel=attention_kernel,
            truncation=truncation,
            chat_template=str(chat_template) if chat_template else None,
            prompt_suffix=prompt_suffix,
            chat_template_kwargs=None if chat_template_kwargs is None else json.dumps(dict(chat_template_kwargs)),
        )
        return cls(*load_engine(path, config, choose_device(device), cache_gib))

    def _details(self, transcripts: list[Transcript], extras: Extras) -> list[Score | None]:
        if warning := self._encoder.warning(extras):
            warnings.warn(warning, stacklevel=1)  # From one place, Python shows it once.
        return self._engine.run(self._encoder.encode(transcripts, extras), extras.token_values)

    def adds_to_prompts(self) -> bool:
        return self._encoder.adds_to_prompts

    def reference_key(self) -> str | None:
        return self._encoder.record.reference_key

    def tokenizer(self) -> Tokenizer | None:
        return self._encoder.tokenizer
