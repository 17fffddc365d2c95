"""Incremental scoring against scoring again, and the HTTP server against the scorer in this process."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from bench.measure import Contender, race
from bench.races import Track
from bench.workloads import VOCABULARY, rl_rows
from verifier import Client, Scorer
from verifier.runtime.console import show_table
from verifier.runtime.hardware import is_gpu


def race_search(folder: Path, block: int, track: Track) -> None:
    """Eight steps of a search with 4 beams of width 2, after a prompt of one block."""
    rng = np.random.default_rng(0)
    searches = []
    for number in range(track.rounds + 1):
        prompt, beams, steps = rng.integers(VOCABULARY, size=block).tolist(), [list[int]()] * 4, []
        for _ in range(8 if number else 1):
            steps.append([beam + rng.integers(VOCABULARY, size=block).tolist() for beam in beams for _ in range(2)])
            beams = [steps[-1][i] for i in rng.permutation(8)[:4]]
        searches.append((prompt, steps))
    cached, plain = (Scorer.from_pretrained(folder, precision=track.precision, cache_gib=gib) for gib in (4, 0))

    def by_step(scorer: Scorer) -> Contender:
        return lambda i: [scorer.score([searches[i][0]] * 8, step) for step in searches[i][1]]

    contenders: dict[str, Contender] = {
        "cached": by_step(cached),
        "each step again, as a tree": by_step(plain),
        "each prefix again": lambda i: [
            [plain.score([searches[i][0]], [x])[0] for x in step] for step in searches[i][1]
        ],
    }
    race("Scoring: a search of 8 blocks", contenders, track.rounds, track.device, track.tolerance)


def race_reward_model(backbone: Path, completion: int, track: Track) -> None:
    """A stock sequence classifier on RL groups of 16, here and in transformers' own sorted, padded batches."""
    folder = backbone.with_name("reward_model")
    stock = AutoModelForSequenceClassification.from_pretrained(
        backbone, num_labels=1, pad_token_id=VOCABULARY - 1, use_kernels=False
    )
    stock.save_pretrained(folder)
    stock.to(track.device, torch.bfloat16 if track.precision == "bf16" else torch.float32)
    scorer, rows = (
        Scorer.from_pretrained(folder, precision=track.precision, cache_gib=0),
        rl_rows(4 * (track.rounds + 1), completion),
    )
    prompts, completions = ([ids for row in rows for ids in row[name]] for name in ("roll_in_ids", "roll_outs_ids"))

    @torch.inference_mode()
    def padded(number: int) -> list[float]:
        """Padding is on the right, so it needs no mask, and is faster without."""
        ids = {i: torch.tensor(prompts[i] + completions[i]) for i in range(64 * number, 64 * number + 64)}
        order, values = sorted(ids, key=lambda i: -len(ids[i])), dict[int, float]()
        while order:
            count = max(1, (65536 if is_gpu(track.device) else 4096) // len(ids[order[0]]))
            members, order = order[:count], order[count:]
            batch = torch.nn.utils.rnn.pad_sequence([ids[i] for i in members], True, VOCABULARY - 1).to(track.device)
            values.update(
                zip(members, stock(batch, use_cache=False).logits[:, 0].float().sigmoid().tolist(), strict=True)
            )
        return [values[i] for i in ids]

    contenders: dict[str, Contender] = {
        "prefix tree": lambda i: scorer.score(prompts[64 * i : 64 * i + 64], completions[64 * i : 64 * i + 64]),
        "transformers, sorted and padded": padded,
    }
    race("Scoring: a stock reward model on RL groups of 16", contenders, track.rounds, track.device, track.tolerance)


def race_server(folder: Path, completion: int, track: Track) -> None:
    """Each round is 16 new RL groups, sent one roll-out a request by 64 clients at once."""
    pairs = [
        pair
        for row in rl_rows(16 * (track.rounds + 1), completion)
        for pair in zip(row["roll_in_ids"], row["roll_outs_ids"], strict=True)
    ]
    rounds = [pairs[start : start + 256] for start in range(0, len(pairs), 256)]
    scorer = Scorer.from_pretrained(folder, precision=track.precision, cache_gib=0)
    with serving(folder, "--precision", track.precision) as (url, _), ThreadPoolExecutor(64) as clients:
        client = Client(url)
        contenders: dict[str, Contender] = {
            "Scorer, one call": lambda i: scorer.score([a for a, _ in rounds[i]], [b for _, b in rounds[i]]),
            "64 HTTP clients": lambda i: list(clients.map(lambda x: client.score([x[0]], [x[1]])[0], rounds[i])),
        }
        race("Serving: RL groups of 16", contenders, track.rounds, track.device, track.tolerance)
        time_short_behind_long(client, 6000 * completion // 1024, track.rounds)


@contextmanager
def serving(folder: Path, *flags: str) -> Iterator[tuple[str, int]]:
    """A real server's URL and process id."""
    command = [sys.executable, "-m", "verifier.serve", "--model-path", str(folder), "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield re.findall(r"http://\S+", server.stdout.readline())[0], server.pid
        finally:
            server.terminate()


def time_short_behind_long(client: Client, length: int, rounds: int) -> None:
    """A request of 32 tokens, sent at a random point in the first half of one of 48 unshared roll-outs."""
    rng = np.random.default_rng(0)

    def seconds_for(count: int, tokens: int) -> float:
        ids = rng.integers(VOCABULARY, size=(count, tokens))
        prompts, completions = ids[:, :1].tolist(), ids[:, 1:].tolist()
        began = time.perf_counter()
        client.score(prompts, completions)
        return time.perf_counter() - began

    alone, times = seconds_for(48, length), []
    with ThreadPoolExecutor(1) as background:
        for _ in range(rounds):
            long = background.submit(seconds_for, 48, length)
            time.sleep(alone * rng.uniform(0.1, 0.5))
            times.append((seconds_for(1, 32), long.result()))
    shorts, longs = np.transpose(times)
    fractions = shorts / longs
    show_table(
        f"Serving: a short request behind one of 48 x {length:,} tokens",
        ["long: median s", "short: median s", "short / long: median", "worst"],
        [[float(x) for x in (np.median(longs), np.median(shorts), np.median(fractions), fractions.max())]],
    )
