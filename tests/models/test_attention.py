import sys
import types
from functools import partial

import numpy as np
import pytest
import torch

from tests import makers
from verifier.data.packing import pack
from verifier.models import attention_gpu
from verifier.models.attention import reference_attention
from verifier.models.attention_cpu import blockwise_attention
from verifier.models.attention_gpu import varlen_attention
from verifier.models.backbone import Attention
from verifier.models.delta_net import reference_kernel
from verifier.models.exactness import check_delta_kernel, check_flash_kernel
from verifier.models.tree import Tree
from verifier.runtime.errors import RunError, UserError

CPU = torch.device("cpu")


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
        mask = mask.triu(len(k_i) - len(q_i) - window_size[0]) if window_size else mask
        scores = torch.einsum("qhd,khd->hqk", q_i, k_i).float() * softmax_scale + mask.log()
        out.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v_i))
    return torch.cat(out)


@pytest.fixture
def install_flash_attn(monkeypatch):
    def install(function):
        monkeypatch.setitem(
            sys.modules, "flash_attn", function and types.SimpleNamespace(flash_attn_varlen_func=function)
        )
        attention_gpu.flash_attn_package.cache_clear()

    yield install
    attention_gpu.flash_attn_package.cache_clear()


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


def test_the_cpu_path_works_in_bf16():
    assert error_from_reference(blockwise_attention, random_tree(4)[0], torch.bfloat16) < 2e-2


@pytest.mark.parametrize("seed", range(15))
def test_the_varlen_indices_give_the_reference(seed, install_flash_attn):
    install_flash_attn(documented_varlen)
    assert error_from_reference(varlen_attention, random_tree(seed)[0]) < 1e-5


def test_pytorchs_own_operator_accepts_the_call_and_has_a_backward(install_flash_attn):
    install_flash_attn(None)
    tree = random_tree(4, torch.device("meta"))[0]
    q, k, v = (torch.empty(1, n, len(tree), 16, device="meta", requires_grad=True) for n in (4, 2, 2))
    out = varlen_attention(q, k, v, tree, 0.3)
    assert out.shape == q.shape
    assert torch.autograd.grad(out.sum(), k)[0].shape == k.shape
    with pytest.raises(UserError, match="flash-attn"):
        varlen_attention(q, k, v, tree, 0.3, dropout=0.1)


def test_the_start_up_comparison_catches_a_kernel_that_aligns_top_left(install_flash_attn):
    install_flash_attn(documented_varlen)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            check_flash_kernel(Attention(4, 2, 8), CPU)
    install_flash_attn(lambda *args, **kwargs: documented_varlen(*args, **kwargs, align="top-left"))
    with pytest.raises(RunError, match="from the reference"):
        check_flash_kernel(Attention(4, 2, 8), CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("package", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_the_gpu_kernels_equal_the_reference(seed, package, install_flash_attn):
    install_flash_attn(pytest.importorskip("flash_attn").flash_attn_varlen_func if package else None)
    assert error_from_reference(varlen_attention, random_tree(seed, torch.device("cuda"))[0], torch.bfloat16) < 2e-2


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
    assert window_and_sinks_error(varlen_attention, random_tree(seed)[0], 7, False) < 1e-5
    install_flash_attn(lambda *args, **kwargs: documented_varlen(*args, **kwargs | {"window_size": None}))
    with pytest.raises(RunError, match="from the reference"):
        check_flash_kernel(Attention(4, 2, 8, window=4096), CPU)


def test_pytorchs_operators_accept_a_window_and_sinks(install_flash_attn):
    install_flash_attn(None)
    tree = random_tree(4, torch.device("meta"))[0]
    inputs = [torch.empty(1, n, len(tree), 16, device="meta", requires_grad=True) for n in (4, 2, 2)]
    sinks = torch.empty(4, device="meta", requires_grad=True)
    gradients = torch.autograd.grad(varlen_attention(*inputs, tree, 0.3, 0.0, 7, sinks).sum(), [*inputs, sinks])
    assert [x.shape for x in gradients] == [x.shape for x in (*inputs, sinks)]


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "sinks"), [(7, False), (7, True), (None, True)])
def test_windows_and_sinks_on_a_gpu_equal_the_reference(window, sinks):
    tree = random_tree(4, torch.device("cuda"))[0]
    assert window_and_sinks_error(varlen_attention, tree, window, sinks, torch.bfloat16) < 2e-2


def test_the_start_up_comparison_catches_a_delta_kernel_that_drops_its_states_gradient():
    def careless(*args, initial_state, **kwargs):
        return reference_kernel()(
            *args, initial_state=None if initial_state is None else initial_state.detach(), **kwargs
        )

    net = types.SimpleNamespace(num_v_heads=2, head_k_dim=32, head_v_dim=16)
    check_delta_kernel(net, reference_kernel(), CPU)
    with pytest.raises(RunError, match="delta rule kernel is off"):
        check_delta_kernel(net, careless, CPU)
