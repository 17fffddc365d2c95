"""The verifier as a group hook for ART."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verifier.data.endings import FINISH_REASONS
from verifier.data.rows.chats import split_chat
from verifier.data.transcript import Tools, Transcript
from verifier.rl._audit import Judge
from verifier.rl._audit_share import SHARE, Share
from verifier.rl._batch import RewardBatch, validation_rows
from verifier.rl._reward import Verifier, make_reward


class VerifierHook:
    """For `gather_trajectory_groups(..., after_each=...)`. It sets each trajectory's reward.

    `tools` and `chat_template_kwargs` fill in what a trajectory does not record. A `judge` also gets
    `trajectories`, and each key of their metadata as a column.
    """

    def __init__(
        self,
        verifier: Verifier,
        *,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        judge: Judge | str | None = None,
        audit_share: Share = SHARE,
        audit_path: str | Path | None = None,
        audit_seed: int | None = None,
    ) -> None:
        self._tools, self._options = tools, dict(chat_template_kwargs or {})
        self._reward = make_reward(verifier, judge, audit_share, audit_path, audit_seed)

    async def __call__(self, group: Any) -> Any:
        trajectories = list(group.trajectories)
        metadata = [getattr(trajectory, "metadata", {}) for trajectory in trajectories]
        columns = {key: [fields.get(key) for fields in metadata] for key in set().union(*metadata)}
        batch = RewardBatch(
            [self._transcript(trajectory) for trajectory in trajectories],
            columns | {"trajectories": trajectories},
            validation=validation_rows(metadata),
        )
        rewards, _ = await self._reward.acall(batch)
        for trajectory, reward in zip(trajectories, rewards, strict=True):
            trajectory.reward = reward
            if metrics := self._reward.metrics("audit_"):
                trajectory.metrics |= metrics
        return group

    def _transcript(self, trajectory: Any) -> Transcript:
        item = _from_exchanges(trajectory) if getattr(trajectory, "exchanges", None) else _from_choices(trajectory)
        options = self._options | (item.template_kwargs or {})
        return item._replace(tools=_type_first(item.tools) or self._tools, template_kwargs=options)


def _from_choices(trajectory: Any) -> Transcript:
    """`trajectory.messages()` would drop a choice's reasoning."""
    turns = trajectory.messages_and_choices
    messages = [{"content": ""} | (turn if isinstance(turn, dict) else turn.message.to_dict()) for turn in turns]
    prompt, completion = split_chat(messages)
    return Transcript(prompt, completion, not _was_cut_off(turns[-1]), tools=getattr(trajectory, "tools", None))


def _from_exchanges(trajectory: Any) -> Transcript:
    history = trajectory.history().as_chat_completions_history()
    prompt, completion = split_chat([{"content": ""} | message for message in history.messages])
    source = history.message_sources[-1]
    reply = source and source.exchange.response
    if hasattr(reply, "choices"):
        reply = next((choice for choice in reply.choices if choice.index == source.choice_index), None)
    return Transcript(
        prompt, completion, not _was_cut_off(reply), tools=history.tools, template_kwargs=history.chat_template_kwargs
    )


def _type_first(tools: Tools) -> list[Any]:
    """ART moves a schema's `type` to the end, while the server wrote it first in the policy's prompt."""
    return [{"type": "function"} | tool for tool in tools or ()]


def _was_cut_off(reply: Any) -> bool:
    reasons = (getattr(reply, field, None) for field in ("finish_reason", "stop_reason", "status"))
    return any(FINISH_REASONS.get(str(reason)) is False for reason in reasons)
