import sys
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention

from tests import makers
from verifier import Scorer
from verifier.data.batching.packing import pack
from verifier.models.attention import dispatch as attention
from verifier.models.attention import flex as attention_flex
from verifier.models.attention import kernels as attention_kernels
from verifier.models.attention.cpu import blockwise_attention
from verifier.models.attention.dispatch import reference_attention
from verifier.models.attention.gpu import varlen_attention
from verifier.models.attention.kernels import KERNELS
from verifier.models.backbone import Attention
from verifier.models.delta_net import reference_kernel
from verifier.models.exactness import check_attention_kernel, check_delta_kernel
from verifier.models.tree import Tree
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.hardware import choose_device

CPU = torch.device("cpu")
FLASH_ATTN = KERNELS["flash-attn"]


def random_tree(seed, device=CPU):
    """With an odd seed only some of the tokens are queries."""
    rng = np.random.default_rng(seed)
    packed = pack(makers.random_sequences(rng, rng.integers(1, 25), longest=rng.choice([5, 40, 250])))
    active = np.repeat(rng.random(len(packed.tokens)) < 0.5, rng.choice([1, 7, 150]))[: len(packed.tokens)]
    active[-1] = True
    return Tree(packed.tokens, packed.positions, packed.ends, device, active if seed % 2 else None), packed.paths


def output_and_gradients(attend, tree, dtype=torch.float32, more=()):
    torch.manual_seed(0)
    queries, keys = (int(tree.active.sum()), 4), (len(tree), 2)
    *qkv, grad = (torch.randn(1, *n, 16).transpose(1, 2).to(tree.device, dtype) for n in (queries, keys, keys, queries))
    out = attend(*(x.requires_grad_() for x in qkv), tree, 0.3)
    return dict(enumerate(x.float() for x in [out.detach(), *torch.autograd.grad(out, [*qkv, *more], grad)]))


def error_from_reference(attend, tree, dtype=torch.float32):
    actual, expected = output_and_gradients(attend, tree, dtype), output_and_gradients(reference_attention, tree)
    return makers.relative_error(actual, expected)


def documented_varlen(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, softmax_scale, causal, align="bottom-right", window_size=None
):
    """flash_attn_varlen_func as its documentation describes it."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[0], cu_k[0], cu_q[-1], cu_k[-1]) == (0, 0, len(q), len(k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert causal and not dropout_p
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out = []
    for q_i, k_i, v_i in zip(
        *(x.split(cu.diff().tolist()) for x, cu in ((q, cu_q), (k, cu_k), (v, cu_k))), strict=True
    ):
        mask = torch.ones(len(q_i), len(k_i)).tril(len(k_i) - len(q_i) if align == "bottom-right" else 0)
        mask = mask.triu(len(k_i) - len(q_i) - window_size[0]) if window_size and window_size[0] >= 0 else mask
        scores = torch.einsum("qhd,khd->hqk", q_i, k_i).float() * softmax_scale + mask.log()
        out.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v_i))
    return torch.cat(out)


def documented_varlen_4(
    q, k, v, qv=None, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size
):
    """FlashAttention-4's, which has no dropout, takes None for no window, and returns the log-sum-exp too."""
    assert qv is None and window_size[0] != -1
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = None if window_size[0] is None else window_size
    return documented_varlen(q, k, v, *lengths, 0, softmax_scale, causal, window_size=window), None


@pytest.fixture
def install_flash_attn(monkeypatch):
    def install(function, module="flash_attn"):
        monkeypatch.setitem(sys.modules, module, function and types.SimpleNamespace(flash_attn_varlen_func=function))

    return install


@pytest.mark.parametrize("seed", range(5))
def test_the_reference_equals_causal_attention_on_each_sequence(seed):
    tree, paths = random_tree(seed)
    q, k, v = torch.randn(3, 1, 2, len(tree), 8)
    out = reference_attention(q[:, :, tree.active], k, v, tree, 8**-0.5)
    for path in paths:
        alone = torch.nn.functional.scaled_dot_product_attention(*(x[:, :, path] for x in (q, k, v)), is_causal=True)
        torch.testing.assert_close(out[:, :, tree.rows[path[tree.active[path]]]], alone[:, :, tree.active[path]])


@pytest.mark.parametrize("seed", range(30))
def test_the_cpu_path_equals_the_reference(seed):
    assert error_from_reference(blockwise_attention, random_tree(seed)[0]) < 1e-5


@pytest.mark.parametrize("few_pairs", [0, 2000, 10**9])
def test_the_cpu_path_works_in_bf16_whichever_blocks_it_widens(few_pairs, monkeypatch):
    monkeypatch.setattr("verifier.models.attention.cpu._FEW_PAIRS", few_pairs)
    assert error_from_reference(blockwise_attention, random_tree(4)[0], torch.bfloat16) < 2e-2


@pytest.mark.parametrize("seed", range(15))
def test_the_varlen_indices_give_the_reference(seed, install_flash_attn):
    install_flash_attn(documented_varlen)
    assert error_from_reference(FLASH_ATTN, random_tree(seed)[0]) < 1e-5


def test_the_last_layer_gives_the_kernel_a_traces_keys_once_however_many_turns_it_has(install_flash_attn):
    keys = []
    install_flash_attn(lambda q, k, *rest, **more: keys.append(len(k)) or documented_varlen(q, k, *rest, **more))
    tree = Tree(np.zeros(400), np.arange(400), np.full(400, 400), CPU).narrowed(np.arange(3, 400, 4))
    assert error_from_reference(FLASH_ATTN, tree) < 1e-5
    assert keys == [400]


def test_pytorchs_own_operator_accepts_the_call_and_has_a_backward():
    tree = random_tree(4, torch.device("meta"))[0]
    q, k, v = (torch.empty(1, n, len(tree), 16, device="meta", requires_grad=True) for n in (4, 2, 2))
    out = varlen_attention(q, k, v, tree, 0.3, dropout=0.1)
    assert out.shape == q.shape
    assert torch.autograd.grad(out.sum(), k)[0].shape == k.shape


def test_the_start_up_comparison_catches_a_kernel_that_aligns_top_left(install_flash_attn):
    install_flash_attn(documented_varlen)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            check_attention_kernel(FLASH_ATTN, Attention(4, 2, 8), CPU)
    install_flash_attn(lambda *args, **kwargs: documented_varlen(*args, **kwargs, align="top-left"))
    with pytest.raises(RunError, match="from the reference"):
        check_attention_kernel(FLASH_ATTN, Attention(4, 2, 8), CPU)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.gpu(only="real") if x == "flex" else pytest.mark.gpu) for x in KERNELS]
)
def test_the_gpu_kernels_equal_the_reference(name):
    device = choose_device()
    try:
        KERNELS[name].require(Attention(4, 2, 16, window=7), 0, device, torch.bfloat16)
    except UserError as refusal:
        pytest.skip(str(refusal))
    for seed in range(10):
        tree = random_tree(seed, device)[0]
        assert window_and_sinks_error(KERNELS[name], tree, 7 if seed > 7 else None, False, torch.bfloat16) < 2e-2


@pytest.mark.gpu(only="real")
@pytest.mark.parametrize("with_sinks", [False, True])
def test_dropout_on_a_gpu_is_unbiased_and_the_backward_pass_drops_the_same_weights(with_sinks):
    tree = random_tree(4, choose_device())[0]
    q, k, v = torch.rand(3, 1, 4, len(tree), 16, device=tree.device, dtype=torch.bfloat16)
    sinks = torch.zeros(4, device=tree.device) if with_sinks else None
    plain, out = (varlen_attention(q, k, v.requires_grad_(), tree, 0.3, p, None, sinks).float() for p in (0.0, 0.5))
    assert (out - plain).abs().max() > 0.1
    assert out.mean().item() == pytest.approx(plain.mean().item(), rel=0.05)
    # The output is linear in v, so this holds only if both passes have one mask.
    grad = (out - plain).detach()
    assert (torch.autograd.grad(out, v, grad)[0].float() * v).sum().item() == pytest.approx(
        (out * grad).sum().item(), rel=0.05
    )


def window_and_sinks_error(attend, tree, window, with_sinks, dtype=torch.float32):
    results = []
    for function, kind in ((attend, dtype), (reference_attention, torch.float32)):
        sinks = torch.tensor([-1.0, 0, 1, 3], device=tree.device, requires_grad=True)
        called = partial(function, window=window, sinks=sinks if with_sinks else None)
        results.append(output_and_gradients(called, tree, kind, [sinks] * with_sinks))
    return makers.relative_error(*results)


@pytest.mark.parametrize(("window", "sinks"), [(1, False), (7, True), (100, False), (None, True)])
@pytest.mark.parametrize("seed", range(6))
def test_windows_and_sinks_on_the_cpu_equal_the_reference(seed, window, sinks):
    assert window_and_sinks_error(blockwise_attention, random_tree(seed)[0], window, sinks) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_a_varlen_kernels_window_is_the_trees(seed, install_flash_attn):
    install_flash_attn(documented_varlen)
    assert window_and_sinks_error(FLASH_ATTN, random_tree(seed)[0], 7, False) < 1e-5
    install_flash_attn(lambda *args, **kwargs: documented_varlen(*args, **kwargs | {"window_size": None}))
    with pytest.raises(RunError, match="from the reference"):
        check_attention_kernel(FLASH_ATTN, Attention(4, 2, 8, window=4096), CPU)


def test_pytorchs_operators_accept_a_window_and_sinks():
    tree = random_tree(4, torch.device("meta"))[0]
    inputs = [torch.empty(1, n, len(tree), 16, device="meta", requires_grad=True) for n in (4, 2, 2)]
    sinks = torch.empty(4, device="meta", requires_grad=True)
    gradients = torch.autograd.grad(varlen_attention(*inputs, tree, 0.3, 0.0, 7, sinks).sum(), [*inputs, sinks])
    assert [x.shape for x in gradients] == [x.shape for x in (*inputs, sinks)]


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "sinks"), [(7, False), (7, True), (None, True)])
def test_windows_and_sinks_on_a_gpu_equal_the_reference(window, sinks):
    tree = random_tree(4, choose_device())[0]
    assert window_and_sinks_error(varlen_attention, tree, window, sinks, torch.bfloat16) < 2e-2


def test_the_start_up_comparison_catches_a_delta_kernel_that_drops_its_states_gradient():
    def careless(*args, initial_state, **kwargs):
        return reference_kernel(
            *args, initial_state=None if initial_state is None else initial_state.detach(), **kwargs
        )

    net = types.SimpleNamespace(num_v_heads=2, head_k_dim=32, head_v_dim=16)
    check_delta_kernel(net, reference_kernel, CPU)
    with pytest.raises(RunError, match="delta rule kernel is off"):
        check_delta_kernel(net, careless, CPU)


def test_a_delta_kernel_with_no_backward_pass_may_score_and_is_refused_for_training():
    def fail(_):
        raise RuntimeError("this Triton gives wrong gradients")

    def forward_only(*args, **kwargs):
        out, state = reference_kernel(*args, **kwargs)
        if out.requires_grad:
            out.register_hook(fail)
        return out, state

    net = types.SimpleNamespace(num_v_heads=2, head_k_dim=32, head_v_dim=16)
    check_delta_kernel(net, forward_only, CPU, backward=False)
    with pytest.raises(RunError, match=r"wrong gradients\nUpgrade"):
        check_delta_kernel(net, forward_only, CPU, backward=True)


@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 7), (3, 1)])
def test_flash_attention_4s_call_gives_the_reference(seed, window, install_flash_attn):
    install_flash_attn(documented_varlen_4, "flash_attn.cute")
    assert window_and_sinks_error(KERNELS["flash-attn-4"], random_tree(seed)[0], window, False) < 1e-5


def test_the_gradients_of_a_prompts_512_copies_add_up_without_bf16s_rounding(install_flash_attn):
    install_flash_attn(lambda q, k, v, *_, **__: q + v.sum(0))
    packed = pack([np.array([0, last]) for last in range(512)])
    tree = Tree(packed.tokens, packed.positions, packed.ends, CPU)
    q, k, v = torch.zeros(3, 1, 1, len(tree), 8, dtype=torch.bfloat16)
    out = FLASH_ATTN(q, k, v.requires_grad_(), tree, 1.0)
    assert torch.autograd.grad(out[0, 0, 0].sum(), v)[0][0, 0, 0, 0] == 512  # In bf16, 256 + 1 is 256.


@pytest.mark.parametrize("window", [None, 1, 300])
@pytest.mark.parametrize("seed", range(4))
def test_flex_attentions_tiles_and_mask_show_exactly_the_visible_keys(seed, window):
    rng = np.random.default_rng(seed)
    trunk = rng.integers(9, size=500)
    packed = pack([np.r_[trunk[: rng.integers(500)], rng.integers(9, size=rng.integers(1, 400))] for _ in range(5)])
    tree = Tree(packed.tokens, packed.positions, packed.ends, CPU)
    tree = tree.narrowed(np.flatnonzero(rng.random(len(tree)) < 0.4)) if seed % 2 else tree
    mask, expected = attention_flex.block_mask(tree, window), tree.visible(0, len(tree), window)

    def covered(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        tiles = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
        return tiles.repeat_interleave(128, 0).repeat_interleave(128, 1)

    masked, full = covered(mask.kv_num_blocks, mask.kv_indices), covered(mask.full_kv_num_blocks, mask.full_kv_indices)
    seen = (full | masked & create_mask(mask.mask_mod, 1, 1, *full.shape, device="cpu")[0, 0])[: len(expected)]
    assert torch.equal(seen[:, : len(tree)], expected) and not seen[:, len(tree) :].any()
    assert not (masked & full).any() and not (masked | full).all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attentions_forward_pass_equals_the_reference(compiled, monkeypatch):
    # Only the compiled kernel reads the tiles. For a CPU, Inductor builds this mask with static shapes only.
    kernel = torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    monkeypatch.setattr(attention_flex, "_compiled", lambda: kernel)
    for seed, window in [(4, None), (5, 7)]:
        tree = random_tree(seed)[0]
        q, (k, v) = torch.randn(1, 4, int(tree.active.sum()), 16), torch.randn(2, 1, 2, len(tree), 16)
        actual, expected = (
            attend(q, k, v, tree, 0.3, 0.0, window) for attend in (KERNELS["flex"], reference_attention)
        )
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "layer", "dropout", "reason"),
    [
        ("flash-attn", Attention(4, 2, 64, sinks=True), 0, "no attention sinks"),
        ("flash-attn-4", Attention(4, 2, 64), 0.1, "no attention dropout"),
        ("flex", Attention(4, 2, 8), 0, "head size"),
        ("auto", Attention(4, 2, 20), 0, "head size"),
        ("auto", Attention(4, 2, 264), 0, "head size"),
        ("flash-attn", Attention(4, 2, 64), 0, r"value-verifier\[flash-attn\]"),
        ("flex", Attention(4, 2, 64), 0, "on a GPU"),
    ],
)
def test_a_kernel_that_cannot_serve_a_layer_says_why(name, layer, dropout, reason, install_flash_attn):
    install_flash_attn(None)
    with pytest.raises(UserError, match=reason):
        KERNELS[name].require(layer, dropout, CPU, torch.bfloat16)


def test_each_model_keeps_its_own_kernel_in_every_layer(value_model, install_flash_attn, monkeypatch):
    for name, reason in (("flex", "--attention-kernel flex needs"), ("fast", "is one of")):
        with pytest.raises(UserError, match=reason):
            Scorer.from_pretrained(value_model, attention_kernel=name)
    calls = []
    install_flash_attn(lambda *args, **kwargs: calls.append(2) or documented_varlen(*args, **kwargs))
    install_flash_attn(
        lambda *args, **kwargs: calls.append(4) or documented_varlen_4(*args, **kwargs), "flash_attn.cute"
    )
    expected = Scorer.from_pretrained(value_model).score([[1, 2]] * 2, [[3], [4, 5]])
    monkeypatch.setattr(attention_kernels.AttentionKernel, "require", lambda *_: None)
    two, four = (Scorer.from_pretrained(value_model, attention_kernel=name) for name in ("flash-attn", "flash-attn-4"))
    assert calls == [2, 4]  # the start-up comparisons
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: True)
    for scorer, version in ((two, 2), (four, 4)):
        calls.clear()
        assert scorer.score([[1, 2]] * 2, [[3], [4, 5]]) == pytest.approx(expected, abs=1e-5)
        assert calls == [version] * len(scorer._engine.model.layers)
