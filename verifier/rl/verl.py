"""The verifier as a reward manager for verl, which finds it at `reward.reward_kwargs.verifier`."""

from functools import cached_property
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

from verifier.rl._shared import connect, has_ended, rewards, shares_tokenizer


class VerifierRewardManager(RewardManagerBase):
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        self._scoring = connect(config.reward.reward_kwargs.verifier)
        self._tools = _setting(config, "reward.reward_kwargs.tools")
        self._options = _setting(config, "data.apply_chat_template_kwargs")

    async def run_single(self, data: Any) -> dict[str, Any]:
        item = data[-1:][0]
        ids = _unpadded(item, "response")
        if self._reads_prompt_ids:
            values = await self._scoring.ascore([_unpadded(item, "prompt")], [ids])
        else:
            values = await self._scoring.ascore(
                [[dict(message) for message in item.non_tensor_batch["raw_prompt"]]],
                [ids if self._reads_ids else self.tokenizer.decode(ids, skip_special_tokens=True)],
                finished=has_ended(ids, self.tokenizer),
                tools=self._tools,
                chat_template_kwargs=self._options,
            )
        (value,) = rewards(values)
        return {"reward_score": value, "reward_extra_info": {"verifier": value}}

    @cached_property
    def _reads_ids(self) -> bool:
        return shares_tokenizer(self._scoring, self.tokenizer)

    @cached_property
    def _reads_prompt_ids(self) -> bool:
        return self._reads_ids and not self._scoring.adds_to_prompts()


def _setting(config: Any, key: str) -> Any:
    found = OmegaConf.select(config, key)
    return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found


def _unpadded(item: Any, part: str) -> list[int]:
    ids, mask = item.batch[f"{part}s"], item.batch["attention_mask"].bool()
    if f"{part}_len" in item.non_tensor_batch and mask[0]:
        # The agent loop pads each tensor on the right by itself, so its mask does not line up with them.
        return ids[: int(item.non_tensor_batch[f"{part}_len"])].tolist()
    return ids[mask[: len(ids)] if part == "prompt" else mask[-len(ids) :]].tolist()
