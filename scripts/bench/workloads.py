"""Seeded data in the tokens layout, and the random backbones that run it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from verifier.data.batching.dataset import RollOuts, load_roll_outs
from verifier.data.batching.token_table import open_token_table
from verifier.data.columns import Columns
from verifier.data.io.sources import open_splits
from verifier.data.render.prompt_format import PromptFormat
from verifier.runtime.hardware import choose_device

Row = dict[str, list[Any]]
VOCABULARY = 1000

SMALL = {
    "hidden_size": 192,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
QWEN2_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}


QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
"""To add to a shape. Three of each four layers are then Gated DeltaNet, with a head for each attention head."""


def save_backbone(folder: Path, shape: dict[str, Any], vocabulary: int = VOCABULARY) -> Path:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**{"model_type": "qwen2"} | shape, vocab_size=vocabulary, tie_word_embeddings=True)
    with choose_device():  # where drawing the weights is quick
        model = AutoModelForCausalLM.from_config(config)
    model.cpu().save_pretrained(folder)
    return folder


def load(
    path: str, prompt_format: PromptFormat | None = None, max_length: int = 1 << 20, problem_key: str | None = None
) -> RollOuts:
    table = open_token_table(open_splits(path)["train"], Columns(problem_key=problem_key), prompt_format)
    return load_roll_outs(table, path, max_length, vocabulary=1 << 31, soft_labels=False)


def paper_rows(problems: int, shrink: int) -> list[Row]:
    """14 traces a problem, each cut at 4 points, at the paper's mean lengths divided by `shrink`.

    The paper gives only means: 14,300 tokens a sequence, 5,800 of them the roll-out's. Lengths here are
    log-normal, and the chance of a cut grows as the square root of its position.
    """
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(problems):
        prompt, roll_ins = _tokens(rng, 128 / shrink), []
        for _ in range(14):
            trace = _tokens(rng, min(_log_normal(rng, 14_100, 0.45), 32_768) / shrink)
            roll_ins += [prompt + trace[: int(cut * len(trace))] for cut in rng.random(4) ** (2 / 3)]
        roll_outs = [_tokens(rng, min(_log_normal(rng, 6_400, 0.9), 16_384) / shrink) for _ in roll_ins]
        rows.append(_row(rng, roll_ins, roll_outs))
    return rows


def rl_rows(problems: int, completion: int, size: int = 16, prompt: int = 4) -> list[Row]:
    """Groups of `size`, with a prompt that is `prompt` times as long as the mean completion."""
    rng = np.random.default_rng(0)
    return [
        _row(
            rng,
            [_tokens(rng, prompt * completion)] * size,
            [_tokens(rng, n * completion) for n in rng.uniform(0.5, 1.5, size)],
        )
        for _ in range(problems)
    ]


def turn_rows(problems: int, turn: int) -> list[Row]:
    """4 episodes a problem, of 8 turns, with a row for each turn whose roll-in is the whole history.

    A reply and a tool's result have about `turn` tokens each, and the prompt has four times as many.
    """
    rng = np.random.default_rng(0)
    rows: list[Any] = []
    for problem in range(problems):
        prompt = _tokens(rng, 4 * turn)
        for _ in range(4):
            history, label = prompt, int(rng.integers(2))
            for _ in range(8):
                reply, result = (_tokens(rng, n * turn) for n in rng.uniform(0.5, 1.5, 2))
                rows.append({"roll_in_ids": [history], "roll_outs_ids": [reply], "labels": [label], "task": problem})
                history = history + reply + result
    return rows


def unshared_rows(problems: int, length: int) -> list[Row]:
    rng = np.random.default_rng(0)
    return [_row(rng, [_tokens(rng, 16)], [_tokens(rng, _log_normal(rng, length, 0.5))]) for _ in range(problems)]


def _row(rng: np.random.Generator, roll_ins: list[list[int]], roll_outs: list[list[int]]) -> Row:
    return {"roll_in_ids": roll_ins, "roll_outs_ids": roll_outs, "labels": rng.integers(3, size=len(roll_ins)).tolist()}


def _tokens(rng: np.random.Generator, length: float) -> list[int]:
    return rng.integers(VOCABULARY, size=max(1, round(length))).tolist()


def _log_normal(rng: np.random.Generator, mean: float, sigma: float) -> float:
    return rng.lognormal(np.log(mean) - sigma**2 / 2, sigma)
