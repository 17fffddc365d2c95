"""Run by test_conformance.py in ART's Python: prints ART's advantages without and with `scale_rewards`."""

import asyncio
import importlib.util
import json
import sys
from unittest.mock import MagicMock

from tests.rl.art_groups import VerifierHook, art, as_choices, gather_trajectory_groups

# ART computes advantages as it tokenises. Only the tokenising needs these, and it is replaced below.
sys.modules |= {name: MagicMock() for name in ("torch", "transformers", "transformers.tokenization_utils_base")}
sys.modules["art.preprocessing"] = importlib.util.module_from_spec(importlib.util.find_spec("art.preprocessing"))

from art.preprocessing import tokenize  # noqa: E402


def judge(completions, **_):
    return [reply[-1]["content"] == "7" for reply in completions]


def advantages(groups, scale_rewards):
    found = []
    tokenize.assemble_vllm_training_sequences = lambda advantage, **_: found.append(advantage) or []
    list(tokenize.tokenize_trajectory_groups(None, groups, True, scale_rewards))
    return found


async def main(url, count, *replies):
    async def group():
        chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": reply}] for reply in replies]
        return art.TrajectoryGroup([as_choices(chat) for chat in chats])

    hook, groups = VerifierHook(url, judge=judge, audit_share=0.125, audit_seed=0), []
    for _ in range(int(count)):  # one by one, so that the draws come in one order
        groups += await gather_trajectory_groups([group()], after_each=hook)
    print(json.dumps([advantages(groups, False), advantages(groups, True)]))


asyncio.run(main(*sys.argv[1:]))
