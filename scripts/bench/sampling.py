"""`collect` against a batched `generate`, and its sampler against a sort of the whole vocabulary."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from verifier.collect import collect
from verifier.data.columns import Columns
from verifier.data.io.readers import read_file
from verifier.data.io.writers import write_rows
from verifier.generation.config import CollectConfig
from verifier.generation.policies.local import sample
from verifier.models.io.storage import load_causal_lm
from verifier.runtime.console import show_table
from verifier.runtime.hardware import choose_device, has_bf16

ROWS, STEPS, QWEN_VOCABULARY = 16, 12, 151_936
QUESTIONS = [
    "A shop sells 14 pens a day at $3 each. How much does it take in a week?",
    "Solve 3x + 7 = 31, step by step.",
    "Write a Python function that reverses a list.",
    "Tell me a story about a lighthouse.",
]


def sample_by_sorting(logits: Tensor, draws: Tensor, temperature: float, top_p: float) -> Tensor:
    probabilities = (logits.double() / temperature).softmax(1)
    if top_p < 1:
        descending = probabilities.sort(dim=1, descending=True).values
        last = (descending.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        probabilities = probabilities * (probabilities >= descending.gather(1, last))
    cumulative = probabilities.cumsum(1)
    return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]


def race_sampling(folder: Path) -> None:
    """In the process's CPU time, on the logits of the chat model in `folder`."""
    steps, rows = _logits(folder), []
    for temperature, top_p in ((0.6, 0.95), (1.0, 0.95), (1.0, 1.0)):
        seconds = np.zeros(2)
        for logits in steps:
            draws, tokens = torch.rand(ROWS, dtype=torch.float64), []
            for index, sampler in enumerate((sample, sample_by_sorting)):
                began = time.process_time()
                tokens.append(sampler(logits, draws, temperature, top_p))
                seconds[index] += time.process_time() - began
            torch.testing.assert_close(*tokens)
        rows.append([f"{temperature}, {top_p}", *(1000 * seconds / STEPS).tolist(), float(seconds[1] / seconds[0])])
    columns = ["temperature, top-p", "our CPU ms a step", "sorting's", "our speedup"]
    show_table(f"sampling {ROWS} rows of {QWEN_VOCABULARY:,} logits", columns, rows)


def race_collect(
    folder: Path, scratch: Path, rounds: int = 3, problems: int = 16, group: int = 6, limit: int = 32
) -> None:
    """Each side loads the model. `collect` also grades and writes, and its graders' CPU time counts."""
    prompts = [
        f"Tom has {3 + i} cats and gets {2 + i % 8} more. How many has he now? Answer in one sentence."
        for i in range(problems)
    ]
    write_rows(
        data := scratch / "sums.jsonl", lambda: ({"prompt": x, "answer": 5 + i + i % 8} for i, x in enumerate(prompts))
    )
    device, rows = choose_device(), []

    def ours(precision: Any, seed: int) -> int:
        output = scratch / f"{precision}-{seed}.jsonl"
        sizes: dict[str, Any] = {"num_roll_ins": 0, "num_roll_outs": group, "max_new_tokens": limit}
        collect(
            CollectConfig(
                policy=str(folder), data_path=str(data), output_path=output, precision=precision, seed=seed, **sizes
            )
        )
        return sum(len(ids) for _, row in read_file(output, Columns()) for ids in row["roll_outs_ids"])

    def plain(precision: str, seed: int) -> int:
        torch.manual_seed(seed)
        tokenizer, tokens = AutoTokenizer.from_pretrained(folder, padding_side="left"), 0
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        model, step = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device),
            CollectConfig.concurrency // group,
        )
        sampling = {
            "temperature": CollectConfig.temperature,
            "top_p": CollectConfig.top_p,
            "top_k": 0,
            "do_sample": True,
        }
        for start in range(0, problems, step):
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + step]]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            made = model.generate(**inputs.to(device), num_return_sequences=group, max_new_tokens=limit, **sampling)
            lengths = (made[:, inputs["input_ids"].shape[1] :] != tokenizer.eos_token_id).sum(1)
            tokens += int((lengths + 1).clamp_max(limit).sum())
        return tokens

    for precision in ("bf16", "fp32") if has_bf16(device) else ("fp32",):
        totals = np.zeros((2, 3))
        for seed in range(rounds):
            for side in (seed % 2, 1 - seed % 2):
                began = np.array([sum(os.times()[:4]), time.perf_counter(), 0])
                tokens = (ours, plain)[side](precision, seed)
                totals[side] += [sum(os.times()[:4]), time.perf_counter(), tokens] - began
        rows += [
            [f"{name}, {precision}", *(total / rounds).tolist()]
            for name, total in zip(("collect", "generate"), totals, strict=True)
        ]
    show_table(f"{problems * group} roll-outs of up to {limit} tokens", ["", "CPU seconds", "seconds", "tokens"], rows)


def _logits(folder: Path) -> Tensor:
    """[STEPS, ROWS, QWEN_VOCABULARY], along the model's own replies. The added ids repeat each row's tail."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    length = STEPS * ROWS // len(chats)
    made = load_causal_lm(folder, torch.float32).generate(
        **inputs,
        do_sample=True,
        min_new_tokens=length,
        max_new_tokens=length,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.cat(made.logits)
    tail = logits.sort(descending=True).values[:, 1000:]
    added = tail[:, torch.randint(tail.shape[1], (QWEN_VOCABULARY - logits.shape[1],))]
    return torch.cat([logits, added], 1).view(STEPS, ROWS, -1)
