"""The verifier as a reward function for TRL."""

import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from verifier.data.endings import policy_endings
from verifier.data.transcript import Tools, Transcript, as_transcripts
from verifier.rl._audit import SHARE, Audit, Judge
from verifier.rl._shared import (
    Verifier,
    connect,
    make_audit,
    refuse_group_scaling,
    rewards,
    shares_tokenizer,
)
from verifier.runtime.errors import require_extra


class VerifierReward:
    """For `GRPOTrainer(reward_funcs=...)`.

    The policy's `tokenizer`, `tools` and `chat_template_kwargs` are read from the trainer that calls it. Give them
    where it runs apart from its trainer. `judge`, a TRL reward function or a grader's name, gets `audit_share` of
    the roll-outs, and its verdicts correct the reward.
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
        audit_share: float = SHARE,
        audit_path: str | Path | None = None,
    ) -> None:
        self._source, self._tokenizer = verifier, tokenizer
        self._tools, self._options = _schemas(tools), dict(chat_template_kwargs or {})
        self._scoring = connect(verifier)
        self._shared: dict[Any, bool] = {}  # by the policy's tokenizer
        self._auditing: dict[str, Any] = {"judge": judge, "audit_share": audit_share, "audit_path": audit_path}
        self._audit = make_audit(judge, audit_share, audit_path)
        self._seeded = False
        self._corrections: list[float] | None = None
        """What the audit added to each value of the last call, for dense credit."""

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), tools=self._tools, chat_template_kwargs=self._options, **self._auditing)
        return make, (self._source, self._tokenizer)

    def __call__(
        self, prompts: list[Any], completions: list[Any], completion_ids: list[list[int]] | None = None, **_: Any
    ) -> list[float]:
        trainer = getattr(_.get("log_metric"), "__self__", None)  # TRL passes no trainer, but one of its methods.
        if self._audit and not self._seeded:
            self._begin_audit(self._audit, trainer, _.get("trainer_state"))
        values, items = self._values(prompts, completions, completion_ids, trainer)
        if not self._audit:
            return values
        audited = self._audit.rewards(values, items, completion_ids=completion_ids, **_)
        self._corrections = [reward - value for reward, value in zip(audited, values, strict=True)]
        if log_metric := _.get("log_metric"):
            for name, figure in (self._audit.metrics() | {"value": sum(values) / len(values)}).items():
                log_metric(f"audit/{name}", figure)
        return audited

    def _begin_audit(self, audit: Audit, trainer: Any, state: Any) -> None:
        """The draws follow the run's seed, and a resumed run does not repeat its first ones."""
        args = getattr(trainer, "args", None)
        if getattr(args, "scale_rewards", None) == "group":
            refuse_group_scaling(audit, 'GRPOConfig(scale_rewards="batch")')
        if getattr(args, "multi_objective_aggregation", None) == "normalize_then_sum":
            refuse_group_scaling(audit, 'GRPOConfig(multi_objective_aggregation="sum_then_normalize")')
        if args:
            audit.reseed((args.seed, args.process_index, getattr(state, "global_step", 0)))
        self._seeded = True

    def _values(
        self, prompts: list[Any], completions: list[Any], completion_ids: list[list[int]] | None, trainer: Any
    ) -> tuple[list[float], list[Transcript]]:
        """Each roll-out's value, and the roll-outs as TRL gave them."""
        policy = self._tokenizer or getattr(trainer, "processing_class", None)
        policy = getattr(policy, "tokenizer", policy)  # a multimodal processor's
        tokenizer = completion_ids and (policy or self._own_tokenizer_if_it_fits(completions, completion_ids))
        finished = (
            [policy_endings(tokenizer).ids_have_stopped(ids) for ids in completion_ids or ()] if tokenizer else True
        )

        tools, options = [self._tools] * len(prompts), self._options
        if templated := not any(isinstance(prompt, str) for prompt in prompts):  # TRL's template is for messages only.
            tools = [seen or self._tools for seen in _trainers_tools(trainer, len(prompts))]
            options = options | (getattr(trainer, "chat_template_kwargs", None) or {})
        items = as_transcripts(prompts, completions, finished, tools=tools, chat_template_kwargs=options)
        if templated and completion_ids and tokenizer and (not policy or self._is_shared(policy)):
            completions = completion_ids
            template = getattr(trainer, "chat_template", None)
            if policy and (template or policy.chat_template) and not self._adds_to_prompts:
                render = partial(policy.apply_chat_template, chat_template=template, add_generation_prompt=True)
                seen = [render(x, tools=y, return_dict=False, **options) for x, y in zip(prompts, tools, strict=True)]
                return rewards(self._scoring.score(seen, completions)), items
        values = self._scoring.score(prompts, completions, finished=finished, tools=tools, chat_template_kwargs=options)
        return rewards(values), items

    def _is_shared(self, tokenizer: Any) -> bool:
        if tokenizer not in self._shared:
            self._shared[tokenizer] = shares_tokenizer(self._scoring, tokenizer)
        return self._shared[tokenizer]

    @cached_property
    def _adds_to_prompts(self) -> bool:
        return self._scoring.adds_to_prompts()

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
    if name != "DenseGRPOTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("trl")
    from verifier.rl._dense_grpo import DenseGRPOTrainer  # It needs torch and TRL, and the reward does not.

    return DenseGRPOTrainer
