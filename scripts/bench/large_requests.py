"""The server at its default limits: how soon it refuses a request, and what reading the largest does to the rest."""

import json
import pydoc_data.topics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from bench.inference import serving
from verifier.data.render.prompt_format import PromptFormat
from verifier.runtime.console import show_table
from verifier.serving.config import ServeConfig

MIB, ITEMS = 1 << 20, ServeConfig.max_items
PROSE = " ".join(" ".join(pydoc_data.topics.topics.values()).split())  # English that every Python has
Make = Callable[[str], Any]


def measure_large_requests(folder: Path, prompt_format: PromptFormat) -> None:
    def chat(text: str) -> list[dict[str, str]]:
        starts = range(0, len(text), 1000)
        return [{"role": ("assistant", "user")[x // 1000 % 2], "content": text[x : x + 1000]} for x in starts]

    def tokens(completion: Any) -> int:
        content = completion if isinstance(completion, str) or isinstance(completion[0], dict) else np.array(completion)
        return sum(map(len, prompt_format.tokenize([x.content for x in prompt_format.render("?", content)])))

    kinds: dict[str, Make] = {"text": str, "chats": chat, "ids": lambda x: prompt_format.tokenize([x])[0].tolist()}
    rows = []
    for name, make in kinds.items():
        over = _completions(make, 20 * MIB, lambda x: len(_json(x)))
        allowed = _completions(make, ServeConfig.max_request_tokens, tokens)
        with serving(folder) as (url, pid):
            httpx.post(f"{url}/v1/score", json={"prompts": ["?"], "completions": allowed[:1]}, timeout=60)
            body = _body([*allowed[:-1], [10**9]])  # The last item is refused, so all is read and nothing is scored.
            slowest, growth = _watch(url, psutil.Process(pid), body)
            refusal = _seconds_to_refuse(url, _body(over))
        rows.append([name, refusal, len(body) / MIB, slowest, growth / len(body)])
    header = ["completions", "413 for 20 MiB: s", "largest allowed: MiB", "slowest /health: s", "memory growth / body"]
    show_table("Serving: large requests", header, rows)


def _completions(make: Make, total: int, size: Callable[[Any], int]) -> list[Any]:
    """As many different ones as a request may hold, whose sizes add up to nearly `total`."""
    starts = np.linspace(0, len(PROSE) - 50_000, ITEMS, dtype=int)
    rate = np.mean([size(make(PROSE[start : start + 16_000])) / 16_000 for start in starts[::16]])
    completions = [make(PROSE[start : start + int(total / ITEMS / rate)]) for start in starts]
    return completions[: np.cumsum([size(x) for x in completions]).searchsorted(total, side="right")]


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _body(completions: list[Any]) -> bytes:
    return _json({"prompts": ["?"] * len(completions), "completions": completions})


def _seconds_to_refuse(url: str, body: bytes) -> float:
    with httpx.Client(timeout=600) as http:
        began = time.perf_counter()
        answer = http.post(f"{url}/v1/score", content=body)
    assert answer.status_code == 413, answer.text
    return time.perf_counter() - began


def _watch(url: str, server: psutil.Process, body: bytes) -> tuple[float, int]:
    """While `body` is read: the slowest answer of /health, and the most by which the server's memory grows."""
    before, seconds, sizes = server.memory_info().rss, [], []
    with ThreadPoolExecutor(1) as background, httpx.Client(timeout=600) as http:
        answer = background.submit(http.post, f"{url}/v1/score", content=body)
        while not answer.done():
            seconds.append(http.get(f"{url}/health").elapsed.total_seconds())
            sizes.append(server.memory_info().rss)
            time.sleep(0.01)
    assert "outside the vocabulary" in answer.result().text, answer.result().text
    return max(seconds), max(sizes) - before
