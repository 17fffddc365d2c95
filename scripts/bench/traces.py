"""Agent traces: what a value for each turn costs, and how rendering grows with a trace's length."""

import random
import time
from functools import partial
from pathlib import Path
from typing import Any

from bench.measure import Contender, race
from bench.races import Track
from verifier import Scorer
from verifier.data.render.encoder import encode
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.transcript import Transcript
from verifier.runtime.console import show_table

TASK = [{"role": "user", "content": "Make the tests pass."}]


def made_up_trace(turns: int, seed: int) -> list[dict[str, Any]]:
    """Each turn is a call and its result, of about 60 tokens together."""
    rng, messages = random.Random(seed), list[dict[str, Any]]()
    for _ in range(turns):
        call = {"name": "shell", "arguments": {"command": f"cat src/{rng.randrange(1000)}.py"}}
        result = " ".join(rng.choices(["def", "return", "import", "class", "self"], k=12))
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return messages


def race_turns(model: Path, tokenizer: Path, track: Track) -> None:
    options: dict[str, Any] = {"tokenizer_path": tokenizer, "chat_template": "chatml", "max_length": 1 << 15}
    scorer = Scorer.from_pretrained(model, precision=track.precision, cache_gib=0, **options)
    traces = [made_up_trace(300 if number else 10, number) for number in range(track.rounds + 1)]
    contenders: dict[str, Contender] = {
        "the trace's value": lambda i: scorer.score([TASK], [traces[i]]),
        "a value for each turn": lambda i: [
            values and values[-1] for values in scorer.turn_values([TASK], [traces[i]])
        ],
    }
    race("Scoring: a trace of 300 turns", contenders, track.rounds, track.device, track.tolerance)


def time_rendering(prompt_format: PromptFormat, rounds: int) -> None:
    def seconds(turns: int, seed: int) -> float:
        work = partial(encode, prompt_format, [Transcript(TASK, made_up_trace(turns, seed))], ["the trace"])
        began = time.process_time()
        next(work())
        return time.process_time() - began

    best = {turns: min(seconds(turns, seed) for seed in range(rounds + 1)) for turns in (30, 300, 3000)}
    rows = [[turns, took, 1000 * took / turns] for turns, took in best.items()]
    show_table("From messages to ids", ["turns", "CPU seconds", "ms a turn"], rows)
