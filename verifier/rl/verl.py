"""The verifier as a reward manager for verl, which finds it at `reward.reward_kwargs.verifier`."""

from typing import Any

from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

from verifier.rl._shared import connect, has_ended, rewards


class VerifierRewardManager(RewardManagerBase):
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        self._scoring = connect(config.reward.reward_kwargs.verifier)

    async def run_single(self, data: Any) -> dict[str, Any]:
        item = data[-1:][0]
        response = item.batch["responses"]
        ids = response[item.batch["attention_mask"][-len(response) :].bool()].tolist()
        prompt = [dict(message) for message in item.non_tensor_batch["raw_prompt"]]
        text, finished = self.tokenizer.decode(ids, skip_special_tokens=True), has_ended(ids, self.tokenizer)
        (value,) = rewards(await self._scoring.ascore([prompt], [text], finished=finished))
        return {"reward_score": value, "reward_extra_info": {"verifier": value}}
