"""GRPO on the demo's policy in a few lines, with TRL's loss, optimiser and schedule, and several times its speed.

The reward is only called, so it knows nothing of how its advantages are scaled.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

GROUPS, GROUP_SIZE, MAX_NEW_TOKENS, LEARNING_RATE = 16, 8, 9, 1e-4


def read_problems(demo: Path, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of the prompts, and of the right replies with their end token. All problems have one length."""
    rows = [json.loads(line) for line in (demo / name).read_text().splitlines()]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(demo / "policy")
    chats = [[{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["answer"]}] for x in rows]
    ids = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
    reply_length = len(rows[0]["answer"]) + 1
    return ids[:, :-reply_length], ids[:, -reply_length:]


@torch.no_grad()
def true_accuracy(policy: Any, prompts: torch.Tensor, answers: torch.Tensor) -> float:
    """The chance that a sample is the right answer, computed exactly."""
    return _log_probs(policy, prompts, answers).sum(1).exp().mean().item()


def grpo_steps(
    policy: Any,
    problems: tuple[torch.Tensor, torch.Tensor],
    reward: Callable[..., list[float]],
    by_group: bool,
    num_steps: int,
) -> Iterator[int]:
    """Trains `policy`, and yields each step's number. `by_group` divides advantages by their group's deviation."""
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, num_steps)
    epochs = [torch.randperm(len(problems[0])) for _ in range(1 + num_steps * GROUPS // len(problems[0]))]
    for step, rows in enumerate(torch.cat(epochs).split(GROUPS)[:num_steps]):
        replies, written = _sample(policy, problems[0][rows])
        prompts, answers = (x[rows].repeat_interleave(GROUP_SIZE, 0) for x in problems)
        completions = [
            tuple(ids[:length]) for ids, length in zip(replies.tolist(), written.sum(1).tolist(), strict=True)
        ]
        rewards = reward(prompts=list(map(tuple, prompts.tolist())), completions=completions, answer=answers.tolist())

        groups = torch.tensor(rewards, dtype=torch.float32).view(GROUPS, GROUP_SIZE)
        advantages = groups - groups.mean(1, keepdim=True)
        if by_group:
            advantages /= groups.std(1, keepdim=True) + 1e-4

        # Most of a group's roll-outs are equal, so each distinct one is run once, with the sum of their weights.
        distinct, copies = torch.cat([prompts, replies], 1).unique(dim=0, return_inverse=True)
        weights = torch.zeros(len(distinct), replies.shape[1]).index_add(0, copies, advantages.view(-1, 1) * written)
        log_probs = _log_probs(policy, *distinct.split([prompts.shape[1], replies.shape[1]], 1))
        (-(weights * log_probs).sum() / written.sum()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield step


@torch.no_grad()
def _sample(policy: Any, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[roll-outs, tokens]: each prompt's group of replies, padded with the end token, and the mask of their tokens."""
    end, output = policy.config.eos_token_id, policy(prompts, logits_to_keep=1)
    cache, logits = output.cache, output.logits.repeat_interleave(GROUP_SIZE, 0)
    cache.batch_repeat_interleave(GROUP_SIZE)
    tokens, written, ended = [], [], torch.zeros(len(logits), 1, dtype=torch.bool)
    while True:
        tokens.append(logits[:, -1].softmax(-1).multinomial(1).masked_fill(ended, end))
        written.append(~ended)
        ended = tokens[-1] == end
        if ended.all() or len(tokens) == MAX_NEW_TOKENS:
            return torch.cat(tokens, 1), torch.cat(written, 1)
        logits = policy(tokens[-1], cache=cache).logits


def _log_probs(policy: Any, prompts: torch.Tensor, replies: torch.Tensor) -> torch.Tensor:
    ids = torch.cat([prompts, replies[:, :-1]], 1)
    logits = policy(ids, use_cache=False, logits_to_keep=replies.shape[1]).logits
    return logits.log_softmax(-1).gather(2, replies[..., None])[..., 0]
