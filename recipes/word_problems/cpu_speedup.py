"""Makes a policy compute each distinct prefix once. That changes only the rounding, and a GPU has no need of it.

A group's roll-outs repeat their prompt, and often their first words. TRL computes every copy and all the padding. On a
CPU it also runs the output layer on the prompts.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache


class PrefixTree:
    """Its nodes are numbered as they are added, and run as one sequence in which each attends to its own path."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # by (parent, token)
        self._tokens: list[int] = []
        self._paths: list[list[int]] = []

    def add(self, tokens: list[int], after: int = -1) -> list[int]:
        """The nodes from the root to the last of these tokens."""
        path = self._paths[after] if after >= 0 else []
        for token in tokens:
            node = self._nodes.setdefault((path[-1] if path else -1, token), len(self._tokens))
            if node == len(self._tokens):
                self._tokens.append(token)
                self._paths.append([*path, node])
            path = self._paths[node]
        return path

    def run(self, model: Any, cache: Any = None) -> Tensor:
        """[nodes, width]: the hidden states of the nodes that are not yet in the cache."""
        start = 0 if cache is None else cache.get_seq_length()
        paths = self._paths[start:]
        mask = torch.full((len(paths), len(self._paths)), -torch.inf, dtype=model.dtype)
        for row, path in enumerate(paths):
            mask[row, path] = 0
        return model.base_model(
            input_ids=torch.tensor([self._tokens[start:]]),
            position_ids=torch.tensor([[len(path) - 1 for path in paths]]),
            attention_mask=mask[None, None],
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state[0]


def share_prefixes(model: Any, temperature: float) -> None:
    """Call it once `GRPOTrainer` has the model. It must attend to all earlier tokens, as Llama and Qwen2 do."""
    model.forward = partial(_log_probs, model, temperature)
    model.generate = partial(_generate, model, temperature)


def _log_probs(
    model: Any, temperature: float, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **_: Any
) -> SimpleNamespace:
    """As TRL's `fused_lm_head`: for each label but the first column, its log-probability and the entropy there."""
    read, tree, nodes = labels[:, 1:] != -100, PrefixTree(), []
    for ids, mask, row in zip(input_ids, attention_mask.bool(), read, strict=True):
        nodes += tree.add(ids[mask][:-1].tolist())[-int(row.sum()) :]
    distinct, copies = torch.tensor(nodes).unique(return_inverse=True)
    logs = model.lm_head(tree.run(model)[distinct] / temperature).float().log_softmax(1)
    with torch.no_grad():
        entropy = -torch.linalg.vecdot(logs.exp(), logs)
    zeros = torch.zeros(read.shape)
    return SimpleNamespace(
        log_probs=zeros.masked_scatter(read, logs[copies, labels[:, 1:][read]]),
        entropy=zeros.masked_scatter(read, entropy[copies]),
    )


@torch.no_grad()
def _generate(
    model: Any, temperature: float, input_ids: Tensor, attention_mask: Tensor, generation_config: Any
) -> Tensor:
    """Plain sampling, with no top-k or top-p."""
    tree, cache, stops = PrefixTree(), DynamicCache(), torch.tensor(generation_config.eos_token_id)
    tips = torch.tensor(
        [tree.add(ids[mask].tolist())[-1] for ids, mask in zip(input_ids, attention_mask.bool(), strict=True)]
    )
    ids = pad(input_ids, (0, generation_config.max_new_tokens), value=generation_config.pad_token_id)
    rows, hidden = torch.arange(len(ids)), torch.empty(0, dtype=model.dtype)
    for column in range(input_ids.shape[1], ids.shape[1]):
        hidden = torch.cat([hidden[: cache.get_seq_length()], tree.run(model, cache)])
        distinct, copies = tips.unique(return_inverse=True)
        cumulative = model.lm_head(hidden[distinct] / temperature).float().softmax(1).cumsum(1)[copies]
        tokens = torch.searchsorted(cumulative, torch.rand(len(rows), 1) * cumulative[:, -1:])[:, 0]
        ids[rows, column], going = tokens, ~torch.isin(tokens, stops)
        if not len(rows := rows[going]):
            break
        tips = torch.tensor(
            [
                tree.add([token], tip)[-1]
                for token, tip in zip(tokens[going].tolist(), tips[going].tolist(), strict=True)
            ]
        )
    return ids
