"""The verifier as a group hook for ART."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verifier.data.endings import FINISH_REASONS
from verifier.data.rows.chats import split_chat
from verifier.data.transcript import Tools, Transcript
from verifier.rl._audit import SHARE, Judge
from verifier.rl._shared import Verifier, connect, make_audit, rewards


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
        audit_share: float = SHARE,
        audit_path: str | Path | None = None,
    ) -> None:
        self._scoring, self._tools, self._options = connect(verifier), tools, dict(chat_template_kwargs or {})
        self._audit = make_audit(judge, audit_share, audit_path)

    async def __call__(self, group: Any) -> Any:
        items = [_from_exchanges(x) if getattr(x, "exchanges", None) else _from_choices(x) for x in group.trajectories]
        items = [
            x._replace(
                tools=_type_first(x.tools) or self._tools, template_kwargs=self._options | (x.template_kwargs or {})
            )
            for x in items
        ]
        values = rewards(
            await self._scoring.ascore(
                [item.prompt for item in items],
                [item.completion for item in items],
                finished=[item.finished for item in items],
                tools=[item.tools for item in items],
                chat_template_kwargs=[item.template_kwargs for item in items],
            )
        )
        if self._audit:
            trajectories = list(group.trajectories)
            columns = {key: [x.metadata.get(key) for x in trajectories] for x in trajectories for key in x.metadata}
            values = await self._audit.arewards(values, items, **columns | {"trajectories": trajectories})
            for trajectory in trajectories:
                trajectory.metrics |= {f"audit_{name}": figure for name, figure in self._audit.metrics().items()}
        for trajectory, value in zip(group.trajectories, values, strict=True):
            trajectory.reward = value
        return group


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
