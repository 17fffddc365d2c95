"""`Scorer`: a value model in this process."""

from pathlib import Path

import torch
from tokenizers import Tokenizer

from verifier.data.encoder import Encoder
from verifier.data.transcript import Finished, Items, as_transcripts
from verifier.inference.base import Score, Scoring
from verifier.inference.config import Overlong, Precision, ScorerConfig
from verifier.inference.engine import Engine, default_device, load_engine
from verifier.runtime.errors import UserError


class Scorer(Scoring):
    """Scores roll-outs, computing each prefix that they share once. Several threads may call one scorer."""

    def __init__(self, encoder: Encoder, engine: Engine) -> None:
        """Use `from_pretrained`."""
        self._encoder, self._engine = encoder, engine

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
    ) -> "Scorer":
        """Load a model folder, a hub name, or a run folder's best checkpoint.

        `cache_gib` caps the keys and values that are kept between calls; the other options are `verifier score`'s.
        """
        if not cache_gib >= 0:
            raise UserError("cache_gib must not be negative")
        config = ScorerConfig(
            tokenizer_path=str(tokenizer_path) if tokenizer_path else None,
            max_length=max_length,
            overlong=overlong,
            calibrated=calibrated,
            precision=precision,
            micro_batch_tokens=micro_batch_tokens,
        )
        return cls(*load_engine(path, config, torch.device(device or default_device()), cache_gib))

    def details(
        self, prompts: Items, completions: Items, *, finished: Finished = True, token_values: bool = False
    ) -> list[Score | None]:
        return self._engine.run(self._encoder.encode(as_transcripts(prompts, completions, finished)), token_values)

    def tokenizer(self) -> Tokenizer | None:
        return self._encoder.tokenizer
