"""The demo's task, sorting six digits, and a tiny policy that gets it right about half of the time."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

DIGITS = 6
_ALPHABET = "123456789"
_SPECIAL = ["<|user|>", "<|assistant|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def make_problems(seed: int) -> list[dict[str, str]]:
    """100,000 different problems, so that any two slices of the list have none in common."""
    numbers = np.random.default_rng(seed).permutation(len(_ALPHABET) ** DIGITS)[:100_000]
    digits = np.stack(np.unravel_index(numbers, (len(_ALPHABET),) * DIGITS), axis=1)
    prompts = ["".join(_ALPHABET[digit] for digit in row) for row in digits.tolist()]
    return [{"prompt": prompt, "answer": "".join(sorted(prompt))} for prompt in prompts]


def make_policy(folder: Path, problems: list[dict[str, str]], seed: int, accuracy: float = 0.5) -> None:
    """Train a new Qwen2 on worked answers only until its samples reach `accuracy`, and save it."""
    torch.manual_seed(seed)
    tokenizer = _make_tokenizer()
    config = Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        eos_token_id=tokenizer.eos_token_id,
    )
    policy = Qwen2ForCausalLM(config)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    texts = [f"<|user|>{problem['prompt']}<|assistant|>{problem['answer']}<|end|>" for problem in problems]
    for start in range(0, len(texts), 128):
        batch = torch.tensor(tokenizer(texts[start : start + 128])["input_ids"])
        logits = policy(batch[:, :-1], use_cache=False).logits[:, -DIGITS - 1 :]
        losses = F.cross_entropy(logits.transpose(1, 2), batch[:, -DIGITS - 1 :], reduction="none")
        if (-losses.sum(1)).exp().mean() >= accuracy:  # the chance of sampling the whole answer
            break
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    tokenizer.save_pretrained(folder)  # First, as its template marks the folder as the demo's.
    policy.save_pretrained(folder)


def _make_tokenizer() -> Any:
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate([*_SPECIAL, *_ALPHABET])}, merges=[]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )
