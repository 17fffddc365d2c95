"""Run by test_stacks.py in ART's Python: prints the rewards that the hook gives ART's real trajectories."""

import asyncio
import importlib.util
import json
import sys
from datetime import UTC, datetime

for package in ("art", "art.utils"):  # Their __init__ pulls in ART's training and telemetry clients.
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))

from anthropic.types import Message  # noqa: E402
from art import trajectories as art  # noqa: E402
from art.gather import gather_trajectory_groups  # noqa: E402
from openai.types.chat.chat_completion import ChatCompletion, Choice  # noqa: E402

from verifier.rl.art import VerifierHook  # noqa: E402

TIMES = {"start_time": datetime.now(UTC), "end_time": datetime.now(UTC)}


def as_choices(messages, reason="stop", tools=None):
    last = Choice(finish_reason=reason, index=0, message=messages[-1])
    return art.Trajectory(messages_and_choices=[*messages[:-1], last], tools=tools)


def as_exchange(messages, reason="stop", **request):
    choice = Choice(finish_reason=reason, index=0, message=messages[-1])
    response = ChatCompletion(id="1", created=0, model="m", object="chat.completion", choices=[choice])
    request |= {"model": "m", "messages": messages[:-1]}
    exchange = art.ChatCompletionsExchange(request=request, response=response, **TIMES)
    return art.Trajectory(exchanges=art.TrajectoryExchanges(chat_completions=[exchange]))


def as_anthropic(messages, reason="stop"):
    content, usage = [{"type": "text", "text": messages[-1]["content"]}], {"input_tokens": 1, "output_tokens": 1}
    stop = {"stop": "end_turn", "length": "max_tokens"}[reason]
    response = Message(
        id="1", model="m", role="assistant", type="message", content=content, usage=usage, stop_reason=stop
    )
    exchange = art.MessagesExchange(request={"model": "m", "messages": messages[:-1]}, response=response, **TIMES)
    return art.Trajectory(exchanges=art.TrajectoryExchanges(messages=[exchange]))


async def main(url, cases):
    async def group():
        return art.TrajectoryGroup([globals()[form](**case) for form, case in cases])

    (scored,) = await gather_trajectory_groups([group()], after_each=VerifierHook(url))
    print(json.dumps([trajectory.reward for trajectory in scored.trajectories]))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.load(sys.stdin)))
