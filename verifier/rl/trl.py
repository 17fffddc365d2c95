"""The verifier as a reward function for TRL."""

import importlib
import warnings
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from verifier.data.endings import policy_endings
from verifier.data.transcript import Tools, Transcript, as_transcripts
from verifier.rl._audit import Judge
from verifier.rl._audit_share import SHARE, Share
from verifier.rl._batch import RewardBatch
from verifier.rl._policy_tokenizer import as_written, readable_ids, render_prompt, up_to_last_reply
from verifier.rl._reward import Verifier, connect, make_reward
from verifier.rl._trl_trainer import (
    disable_reward_scaling,
    find_trainer,
    guard_unseen_trainer,
    is_validating,
    log_audit,
    weight_of,
)
from verifier.runtime.errors import require_extra

_NEED_TRL = {"DenseGRPOTrainer": "_dense_grpo", "CenteredRolloutLoop": "_async_grpo"}
"""These are imported on first use, as the reward alone needs neither TRL nor torch."""


class VerifierReward:
    """For `GRPOTrainer(reward_funcs=...)`.

    The policy's `tokenizer`, `tools` and `chat_template_kwargs` are read from the trainer that calls it. Give them
    where it runs apart from its trainer. `judge`, a TRL reward function or a grader's name, gets `audit_share` of
    the roll-outs (a number, or the least and the most), and its verdicts correct the reward.
    """

    __name__ = "verifier"  # TRL logs it under this.

    def __init__(
        self,
        verifier: Verifier,
        tokenizer: Any = None,
        *,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        judge: Judge | str | None = None,
        audit_share: Share = SHARE,
        audit_path: str | Path | None = None,
        audit_seed: int | None = None,
    ) -> None:
        self._source, self._tokenizer = verifier, tokenizer
        self._tools, self._options = _schemas(tools), dict(chat_template_kwargs or {})
        self._auditing: dict[str, Any] = {
            "judge": judge,
            "audit_share": audit_share,
            "audit_path": audit_path,
            "audit_seed": audit_seed,
        }
        scoring = connect(verifier)
        self._reward = make_reward(scoring, **self._auditing)
        self._readable_ids, self._verifiers_tokenizer = cache(partial(readable_ids, scoring)), cache(scoring.tokenizer)
        self._called = False
        self.corrections: list[float] | None = None
        """What the audit added to each value of the last call, for dense credit."""

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), tools=self._tools, chat_template_kwargs=self._options, **self._auditing)
        return make, (self._source, self._tokenizer)

    def __call__(
        self, prompts: list[Any], completions: list[Any], completion_ids: list[list[int]] | None = None, **columns: Any
    ) -> list[float]:
        log_metric, step = columns.get("log_metric"), getattr(columns.get("trainer_state"), "global_step", None)
        trainer, audit = find_trainer(log_metric), self._reward.audit
        if getattr(trainer, "verifier_reward", self) is None:
            trainer.verifier_reward = self
        if not audit or audit.least < 1:  # Some rewards are the verifier's values.
            self._guard(trainer, step, from_trl=completion_ids is not None or step is not None, logs=bool(log_metric))

        policy = self._tokenizer or getattr(trainer, "processing_class", None)
        policy = getattr(policy, "tokenizer", policy)  # a multimodal processor's
        template = getattr(trainer, "chat_template", None)
        items, scored = self._transcripts(prompts, completions, completion_ids, trainer, policy)

        def written(row: int) -> Transcript:
            return as_written(policy, items[row], completion_ids[row] if completion_ids else None, template)

        batch = RewardBatch(
            items,
            columns | {"completion_ids": completion_ids},
            scored=scored,
            as_written=written if policy else None,
            validation=range(len(items)) if is_validating(trainer) else (),
            step=step,
        )
        rewards, values = self._reward(batch)
        if audit:
            self.corrections = [reward - value for reward, value in zip(rewards, values, strict=True)]
            if log_metric:
                log_audit(log_metric, trainer, self._reward.metrics("audit/"), values)
        return rewards

    def _guard(self, trainer: Any, step: int | None, from_trl: bool, logs: bool) -> None:
        audit = self._reward.audit
        if hasattr(trainer, "reward_weights") and weight_of(self, trainer):
            disable_reward_scaling(trainer, audit)
        if audit and not self._called:
            if hasattr(trainer, "args"):  # With the step, so that a resumed run does not repeat its first draws.
                audit.seed_by_place(trainer.args.process_index, step or 0)
            elif from_trl and not trainer:
                guard_unseen_trainer(audit, is_grpo=logs and step is not None)
        self._called = True

    def _transcripts(
        self, prompts: list[Any], completions: list[Any], ids: list[list[int]] | None, trainer: Any, policy: Any
    ) -> tuple[list[Transcript], list[Transcript]]:
        """The roll-outs as TRL gave them, and as the verifier reads them: in the policy's own ids, where it can."""
        tokenizer = ids and (policy or self._verifiers_tokenizer_if_it_fits(completions, ids))
        ids = [list(up_to_last_reply(policy, reply)) for reply in ids] if ids and policy else ids
        # With no tokenizer of the policy's, only the messages show where a tool's answer at the end begins.
        answered = [not policy and isinstance(x, list) and x[-1]["role"] != "assistant" for x in completions]
        finished: Any = True
        if ids and tokenizer:
            finished = [
                done or policy_endings(tokenizer).ids_have_stopped(x) for x, done in zip(ids, answered, strict=True)
            ]
        tools, options = [self._tools] * len(prompts), self._options
        if templated := not any(isinstance(prompt, str) for prompt in prompts):  # TRL's template is for messages only.
            tools = [seen or self._tools for seen in _trainers_tools(trainer, len(prompts))]
            options = options | (getattr(trainer, "chat_template_kwargs", None) or {})
        items = as_transcripts(prompts, completions, finished, tools=tools, chat_template_kwargs=options)
        if not (templated and ids and tokenizer) or (policy and self._readable_ids(policy) == "none"):
            return items, items

        template = getattr(trainer, "chat_template", None)
        if policy and (template or policy.chat_template) and self._readable_ids(policy) == "all":
            seen = [render_prompt(policy, item, template, tokenize=True) for item in items]
            return items, as_transcripts(seen, ids, True)
        return items, [x if done else x._replace(completion=y) for x, y, done in zip(items, ids, answered, strict=True)]

    def _verifiers_tokenizer_if_it_fits(self, completions: list[Any], completion_ids: list[list[int]]) -> Any:
        texts = [reply if isinstance(reply, str) else reply[-1].get("content") or "" for reply in completions]
        tokenizer = self._verifiers_tokenizer()
        decoded = tokenizer and tokenizer.decode_batch(completion_ids)
        if decoded and all(text.strip() in of_ids for text, of_ids in zip(texts, decoded, strict=True)):
            return tokenizer
        warnings.warn(
            "the policy's ids are not the verifier's, so a reply that was cut off is scored as if it had ended: "
            "pass VerifierReward(..., tokenizer=the policy's)",
            stacklevel=4,
        )
        return None


def _trainers_tools(trainer: Any, count: int) -> list[Any]:
    """Each roll-out's. With several environments, a prompt shows only its own environment's tools."""
    if names := getattr(trainer, "_batch_environments", None):
        schemas = {name: _schemas(trainer._env_tools[name]) for name in set(names)}
        return [schemas[name] for name in names]
    return [_schemas(getattr(trainer, "tools", None))] * count


def _schemas(tools: Tools) -> list[Any] | None:
    """TRL's tools are functions."""
    if not any(map(callable, tools or ())):
        return list(tools) if tools else None
    from transformers.utils import get_json_schema  # The reward alone needs no transformers.

    return [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]


def __getattr__(name: str) -> Any:
    if name not in _NEED_TRL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("trl")
    return getattr(importlib.import_module(f"verifier.rl.{_NEED_TRL[name]}"), name)
