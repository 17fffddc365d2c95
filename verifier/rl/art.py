"""The verifier as a group hook for ART."""

from typing import Any

from verifier.rl._shared import Verifier, connect, rewards, split_chat


class VerifierHook:
    """For `gather_trajectory_groups(..., after_each=...)`. It sets each trajectory's reward."""

    def __init__(self, verifier: Verifier) -> None:
        self._scoring = connect(verifier)

    async def __call__(self, group: Any) -> Any:
        chats = [split_chat(trajectory.messages()) for trajectory in group.trajectories]
        last_turns = [trajectory.messages_and_choices[-1:] for trajectory in group.trajectories]
        finished = [not any(getattr(turn, "finish_reason", None) == "length" for turn in last) for last in last_turns]
        values = await self._scoring.ascore([chat[0] for chat in chats], [chat[1] for chat in chats], finished=finished)
        for trajectory, value in zip(group.trajectories, rewards(values), strict=True):
            trajectory.reward = value
        return group
