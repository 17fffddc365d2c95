"""The local policy's sampler against a sort of the whole vocabulary, on a trained model's logits."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from verifier.generation.policies.local import sample
from verifier.models.io.storage import load_causal_lm
from verifier.runtime.console import show_table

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
