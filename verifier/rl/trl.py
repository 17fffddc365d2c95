"""The verifier as a reward function for TRL."""

import warnings
from functools import cached_property
from typing import Any

from verifier.rl._shared import Verifier, connect, has_ended, rewards
from verifier.runtime.errors import require_extra


class VerifierReward:
    """For `GRPOTrainer(reward_funcs=...)`. Give the policy's `tokenizer` if it is not the verifier's."""

    __name__ = "verifier"  # TRL logs it under this.

    def __init__(self, verifier: Verifier, tokenizer: Any = None) -> None:
        self._source, self._tokenizer = verifier, tokenizer
        self._scoring = connect(verifier)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._tokenizer)

    def __call__(
        self, prompts: list[Any], completions: list[Any], completion_ids: list[list[int]] | None = None, **_: Any
    ) -> list[float]:
        tokenizer = completion_ids and (self._tokenizer or self._own_tokenizer_if_it_fits(completions, completion_ids))
        finished = [has_ended(ids, tokenizer) for ids in completion_ids or ()] if tokenizer else True
        return rewards(self._scoring.score(prompts, completions, finished=finished))

    @cached_property
    def _own_tokenizer(self) -> Any:
        return self._scoring.tokenizer()

    def _own_tokenizer_if_it_fits(self, completions: list[Any], completion_ids: list[list[int]]) -> Any:
        texts = [reply if isinstance(reply, str) else reply[-1].get("content") or "" for reply in completions]
        decoded = self._own_tokenizer and self._own_tokenizer.decode_batch(completion_ids)
        if decoded and all(text.strip() in own for text, own in zip(texts, decoded, strict=True)):
            return self._own_tokenizer
        warnings.warn(
            "the policy's ids are not the verifier's, so a reply that was cut off is scored as if it had ended: "
            "pass VerifierReward(..., tokenizer=the policy's)",
            stacklevel=3,
        )
        return None


def __getattr__(name: str) -> Any:
    if name != "DenseGRPOTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("trl")
    from verifier.rl._dense_grpo import DenseGRPOTrainer  # It needs torch and TRL, and the reward does not.

    return DenseGRPOTrainer
