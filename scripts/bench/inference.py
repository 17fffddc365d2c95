"""Incremental scoring against scoring again, and the HTTP server against the scorer in this process."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.measure import Contender, race
from bench.races import Track
from bench.workloads import VOCABULARY, rl_rows
from verifier import Client, Scorer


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


def race_server(folder: Path, completion: int, track: Track) -> None:
    """Each round is 16 new RL groups, sent one roll-out a request by 64 clients at once."""
    pairs = [
        pair
        for row in rl_rows(16 * (track.rounds + 1), completion)
        for pair in zip(row["roll_in_ids"], row["roll_outs_ids"], strict=True)
    ]
    rounds = [pairs[start : start + 256] for start in range(0, len(pairs), 256)]
    scorer = Scorer.from_pretrained(folder, precision=track.precision, cache_gib=0)
    flags = ["--model-path", str(folder), "--port", "0", "--precision", track.precision]
    with subprocess.Popen(
        [sys.executable, "-m", "verifier.serve", *flags], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            client = Client(re.findall(r"http://\S+", server.stdout.readline())[0])
            with ThreadPoolExecutor(64) as clients:
                contenders: dict[str, Contender] = {
                    "Scorer, one call": lambda i: scorer.score([a for a, _ in rounds[i]], [b for _, b in rounds[i]]),
                    "64 HTTP clients": lambda i: list(
                        clients.map(lambda x: client.score([x[0]], [x[1]])[0], rounds[i])
                    ),
                }
                race("Serving: RL groups of 16", contenders, track.rounds, track.device, track.tolerance)
        finally:
            server.terminate()
