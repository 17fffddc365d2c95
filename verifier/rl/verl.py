"""The verifier as a reward manager for verl, which finds it at `reward.reward_kwargs.verifier`."""

import asyncio
import inspect
import math
from functools import cached_property
from typing import Any

import ray
from omegaconf import OmegaConf
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

from verifier.data.endings import policy_endings
from verifier.data.transcript import Transcript
from verifier.rl._audit import SHARE
from verifier.rl._shared import connect, make_audit, refuse_group_scaling, rewards, shares_tokenizer


class VerifierRewardManager(RewardManagerBase):
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        self._scoring = connect(config.reward.reward_kwargs.verifier)
        self._tools = _setting(config, "reward.reward_kwargs.tools")
        self._options = _setting(config, "data.apply_chat_template_kwargs")
        judge, share, path = (
            _setting(config, f"reward.reward_kwargs.{x}") for x in ("judge", "audit_share", "audit_path")
        )
        worker = ray.get_runtime_context().get_actor_name() if ray.is_initialized() else None
        self._compute_score = compute_score
        judge = self._by_compute_score if judge == "compute_score" else judge
        self._audit = make_audit(judge, SHARE if share is None else share, path, worker)
        by_group = str(_setting(config, "algorithm.adv_estimator")).lower().startswith(("grpo", "gdpo"))
        if self._audit and by_group and _setting(config, "algorithm.norm_adv_by_std_in_grpo") is not False:
            refuse_group_scaling(self._audit, "algorithm.norm_adv_by_std_in_grpo=False")

    async def run_single(self, data: Any) -> dict[str, Any]:
        item = data[-1:][0]
        ids = _unpadded(item, "response")
        if self._reads_prompt_ids:
            values = await self._scoring.ascore([_unpadded(item, "prompt")], [ids])
        else:
            values = await self._scoring.ascore(
                [[dict(message) for message in item.non_tensor_batch["raw_prompt"]]],
                [ids if self._reads_ids else self.tokenizer.decode(ids, skip_special_tokens=True)],
                finished=policy_endings(self.tokenizer).ids_have_stopped(ids),
                tools=self._tools,
                chat_template_kwargs=self._options,
            )
        (value,) = rewards(values)
        if not self._audit:
            return {"reward_score": value, "reward_extra_info": {"verifier": value}}

        fields, text = item.non_tensor_batch, self.tokenizer.decode(ids, skip_special_tokens=True)
        prompt = [dict(message) for message in fields["raw_prompt"]]
        (reward,) = await self._audit.arewards(
            [value],
            [
                Transcript(
                    prompt,
                    text,
                    policy_endings(self.tokenizer).ids_have_stopped(ids),
                    tools=self._tools,
                    template_kwargs=self._options,
                )
            ],
            ground_truth=[fields.get("reward_model", {}).get("ground_truth")],
            data_source=[fields.get("data_source")],
            extra_info=[fields.get("extra_info", {})],
        )
        # verl wants the same keys of every sample.
        drift = dict.fromkeys(["true_accuracy", "overestimate", "auroc"], math.nan) | self._audit.metrics()
        return {
            "reward_score": reward,
            "reward_extra_info": {"verifier": value} | {f"audit_{x}": y for x, y in drift.items()},
        }

    async def _by_compute_score(
        self, completions: Any, ground_truth: Any, data_source: Any, extra_info: Any, **_: Any
    ) -> list[Any]:
        """verl's own reward function as the judge."""
        if not self._compute_score:
            from verl.utils.reward_score import default_compute_score

            self._compute_score = default_compute_score
        sample = {"data_source": data_source[0], "ground_truth": ground_truth[0], "extra_info": extra_info[0]}
        result = await asyncio.to_thread(self._compute_score, solution_str=completions[0], **sample)
        result = await result if inspect.isawaitable(result) else result
        return [result["score"] if isinstance(result, dict) else result]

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
