"""The verifier as a reward manager for verl, which finds it at `reward.reward_kwargs.verifier`."""

import asyncio
import inspect
import math
import warnings
from functools import cache
from typing import Any

import ray
from omegaconf import OmegaConf
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

from verifier.data.endings import policy_endings
from verifier.data.transcript import Transcript
from verifier.rl._audit import Audit
from verifier.rl._audit_metrics import METRICS
from verifier.rl._batch import RewardBatch, validation_rows
from verifier.rl._policy_tokenizer import as_turns, as_written, readable_ids, up_to_last_reply
from verifier.rl._reward import connect, group_scaling_message, make_reward
from verifier.runtime.errors import UserError

_CURE = "set algorithm.adv_estimator=grpo algorithm.norm_adv_by_std_in_grpo=False"


class VerifierRewardManager(RewardManagerBase):
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        self._compute_score = compute_score
        self._options = _setting(config, "data.apply_chat_template_kwargs")
        settings = _setting(config, "reward.reward_kwargs")
        self._tools = settings.get("tools")
        names = ("judge", "audit_share", "audit_path", "audit_seed")
        auditing = {name: settings[name] for name in names if settings.get(name) is not None}
        if auditing.get("judge") == "compute_score":
            auditing["judge"] = self._by_compute_score
        worker = ray.get_runtime_context().get_actor_name() if ray.is_initialized() else None
        scoring = connect(config.reward.reward_kwargs.verifier)
        self._readable_ids = cache(lambda: readable_ids(scoring, self.tokenizer))  # A server may not be up yet.
        self._reward = make_reward(scoring, **auditing, worker=worker)
        if self._reward.audit and self._reward.audit.least < 1:
            _check_estimator(config, self._reward.audit)

    async def run_single(self, data: Any) -> dict[str, Any]:
        (reward,), (value,) = await self._reward.acall(self._as_batch(data))
        extra_info = {"verifier": value}
        if self._reward.audit:
            # verl wants the same keys of every sample. It reports `acc` at validation, where the reward is the label.
            undefined = {f"audit_{name}": math.nan for name in METRICS}
            extra_info |= {"acc": reward} | undefined | self._reward.metrics("audit_")
        return {"reward_score": reward, "reward_extra_info": extra_info}

    def _as_batch(self, data: Any) -> RewardBatch:
        sample = data[-1:][0]
        fields, ids = sample.non_tensor_batch, up_to_last_reply(self.tokenizer, _unpadded(sample, "response"))
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        item = Transcript(
            [dict(message) for message in fields.get("raw_prompt", ())],
            as_turns(self.tokenizer, ids) or text,
            policy_endings(self.tokenizer).ids_have_stopped(ids),
            tools=self._tools,
            template_kwargs=self._options,
        )
        if self._readable_ids() == "all":
            scored = Transcript(_unpadded(sample, "prompt"), ids)
        else:
            scored = item._replace(completion=ids) if self._readable_ids() == "reply" else item
        gold, extra_info = fields.get("reward_model", {}).get("ground_truth"), fields.get("extra_info") or {}
        columns: dict[str, list[Any]] = {
            "completions": [text],
            "ground_truth": [gold],
            "data_source": [fields.get("data_source")],
            "extra_info": [extra_info],
        }
        return RewardBatch(
            [item],
            columns,
            scored=[scored],
            as_written=lambda _: as_written(self.tokenizer, item, ids),
            validation={0} if data.meta_info.get("validate") else validation_rows(columns["extra_info"]),
            step=fields.get("global_steps"),
            # In verl's own data sets, the `answer` in `extra_info` is a worked solution, and not the gold answer.
            records=[{**extra_info, "answer": gold, "ground_truth": gold, **fields}],
        )

    async def _by_compute_score(
        self, completions: Any, ground_truth: Any, data_source: Any, extra_info: Any, **_: Any
    ) -> list[Any]:
        """verl's own reward function as the judge."""
        if not self._compute_score:
            from verl.utils.reward_score import default_compute_score

            self._compute_score = default_compute_score
        sample = {"data_source": data_source[0], "ground_truth": ground_truth[0], "extra_info": extra_info[0]}
        try:
            result = await asyncio.to_thread(self._compute_score, solution_str=completions[0], **sample)
            result = await result if inspect.isawaitable(result) else result
        except Exception as error:  # verl would drop the group, so a reply that breaks the judge would go unpunished.
            warnings.warn(f"compute_score raised {error!r}, so the roll-out counts as wrong", stacklevel=1)
            return [None]
        # Beside `acc`, the score may be on another scale, or hold a penalty for length.
        return [result.get("acc", result.get("score")) if isinstance(result, dict) else result]


def _check_estimator(config: Any, audit: Audit) -> None:
    """Of the estimators that scale by group, verl passes `norm_adv_by_std_in_grpo` on to plain GRPO alone."""
    estimator = str(_setting(config, "algorithm.adv_estimator")).lower()
    if estimator == "grpo_passk":
        raise UserError(f"grpo_passk rewards a group's largest reward, which under an audit is mostly noise: {_CURE}")
    only_centres = estimator == "grpo" and _setting(config, "algorithm.norm_adv_by_std_in_grpo") is False
    if estimator.startswith(("grpo", "gdpo")) and not only_centres:
        if audit.most < 1:
            raise UserError(group_scaling_message(f"let the audit share rise to 1, or {_CURE}"))
        warnings.warn(group_scaling_message(_CURE, audit), stacklevel=1)


def _setting(config: Any, key: str) -> Any:
    found = OmegaConf.select(config, key)
    return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found


def _unpadded(item: Any, part: str) -> list[int]:
    ids, mask = item.batch[f"{part}s"], item.batch["attention_mask"].bool()
    if f"{part}_len" in item.non_tensor_batch and mask[0]:
        # The agent loop pads each tensor on the right by itself, so its mask does not line up with them.
        return ids[: int(item.non_tensor_batch[f"{part}_len"])].tolist()
    return ids[mask[: len(ids)] if part == "prompt" else mask[-len(ids) :]].tolist()
