"""A reward hook for slime: `--custom-rm-path verifier.rl.slime.reward --rm-url URL`. The server runs the audit."""

import asyncio
from functools import cache
from typing import Any

from verifier.inference.base import as_async
from verifier.inference.client import Client


async def reward(args: Any, sample: Any, **_: Any) -> Any:
    """For one sample or a list. `args` are the live ones, from which slime then reads how to scale advantages."""
    args.grpo_std_normalization = False
    if isinstance(sample, list):
        return await asyncio.gather(*(reward(args, each) for each in sample))
    body = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    _url, number = await as_async(_client(args.rm_url).call)("/slime", body)
    return number


@cache
def _client(urls: str) -> Client:
    return Client([url.removesuffix("/slime") for url in urls.split(",")])
