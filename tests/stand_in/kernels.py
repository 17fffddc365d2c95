"""Operators that only a GPU has, or that take other arguments there."""

from itertools import pairwise

import torch

aten = torch.ops.aten


def _sequences(q, k, v, query_bounds, key_bounds, scale, window):
    """For each sequence, its rows of q and of k, its q, k and v as [heads, tokens, dim], and its masked logits.

    This is FlashAttention's documented rule: the causal mask is aligned at the bottom right.
    """
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape[2] % 8 == 0
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        behind = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)
        hidden = (behind < 0) | (behind > (d if window is None else window))
        logits = (q[:, a:b] @ k[:, c:d].mT * scale).masked_fill(hidden, -torch.inf)
        yield slice(a, b), slice(c, d), q[:, a:b], k[:, c:d], v[:, c:d], logits


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left=None, **_):
    assert causal and not dropout and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    sequences = list(_sequences(q, k, v, cu_q, cu_k, scale, window_size_left))
    out = torch.cat([logits.softmax(-1) @ values for *_, values, logits in sequences], 1)
    log_sums = torch.cat([logits.logsumexp(-1) for *_, logits in sequences], 1)
    return out.transpose(0, 1).contiguous().to(q.dtype), log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def flash_backward(grad, q, k, v, out, log_sums, cu_q, cu_k, *_, scale, window_size_left=None, **__):
    """As the real one does, it trusts the output and the log-sum-exp that it is given."""
    dq, dk, dv = (torch.zeros(q.shape[1], len(x), q.shape[2]) for x in (q, k, v))
    grad, out = (x.float().transpose(0, 1) for x in (grad, out))
    for rows, columns, queries, keys, values, logits in _sequences(q, k, v, cu_q, cu_k, scale, window_size_left):
        weights = (logits - log_sums[:, rows, None]).exp()
        d_logits = weights * (grad[:, rows] @ values.mT - (grad[:, rows] * out[:, rows]).sum(-1, True)) * scale
        dq[:, rows], dk[:, columns], dv[:, columns] = d_logits @ keys, d_logits.mT @ queries, weights.mT @ grad[:, rows]
    by_key_head = (d.unflatten(0, (x.shape[1], -1)).sum(1) for d, x in zip((dq, dk, dv), (q, k, v), strict=True))
    return tuple(d.transpose(0, 1).contiguous().to(q.dtype) for d in by_key_head)


KERNELS = {
    aten._flash_attention_forward: flash_forward,
    aten._flash_attention_backward: flash_backward,
    aten.histc: lambda x, *args, **kwargs: aten.histc(x.float(), *args, **kwargs).to(x.dtype),
    aten.convolution_overrideable: aten.convolution,
    aten.convolution_backward_overrideable: lambda grad, x, w, *args: aten.convolution_backward(
        grad, x, w, None, *args
    ),
}
