import json

import numpy as np
import pytest
import torch
import transformers

from tests import makers
from verifier.data.batching.packing import pack
from verifier.models.dropout import TokenDropout
from verifier.models.exactness import check_length
from verifier.models.heads import Head
from verifier.models.io.saving import save_model
from verifier.models.io.storage import load_model
from verifier.models.tree import Tree
from verifier.models.values import log_odds
from verifier.runtime.errors import UserError


def tree_logits(model, sequences, dropout=0.0, seed=0):
    packed = pack(sequences, model.backbone.shares)
    tree = Tree(packed.tokens, packed.positions, packed.ends, torch.device("cpu"))
    read = np.concatenate(packed.paths)
    hidden = model.hidden_states(tree, read)
    return model.head(TokenDropout(tree, hidden.shape[1], dropout, seed)(hidden, read)).split(
        [len(path) for path in packed.paths]
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "mistral"])
def test_each_sequence_of_a_tree_gets_the_values_it_has_alone(tmp_path, family):
    model = load_model(makers.save_lm(tmp_path, family), Head(3))
    plain = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    sequences = makers.random_sequences(np.random.default_rng(1), 12, 120)
    for sequence, logits in zip(sequences, tree_logits(model, sequences), strict=True):
        expected = model.score(plain(torch.tensor([sequence])).last_hidden_state[0])
        torch.testing.assert_close(logits, expected, atol=1e-6, rtol=1e-4)


def test_the_papers_checkpoint_loads_here_and_ours_loads_in_its_architecture(tmp_path):
    paper = makers.PaperModel.random(rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    paper.save_pretrained(tmp_path / "paper")
    ours = load_model(tmp_path / "paper")
    expected = makers.plain_logits(paper, [7, 8, 9, 10])
    torch.testing.assert_close(tree_logits(ours, [[7, 8, 9, 10]])[0], expected)

    save_model(tmp_path, ours, ours.state_dict())
    back, report = makers.PaperModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(makers.plain_logits(back, [7, 8, 9, 10]), expected)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["architectures"], config["rope_theta"]) == (["Qwen2ForClassifier"], 500.0)


def test_a_backbone_with_other_weight_names_is_saved_and_loaded(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "lm")
    model = load_model(tmp_path / "lm", Head(1))
    save_model(tmp_path, model, model.state_dict())
    assert torch.equal(tree_logits(load_model(tmp_path), [[1, 2, 3]])[0], tree_logits(model, [[1, 2, 3]])[0])


def test_a_backbone_that_reads_later_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs a causal backbone"):
        load_model(makers.save_lm(tmp_path, "bert", is_decoder=False), Head(3))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"max_position_embeddings": 64}),
        ("llama", {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_a_length_that_has_no_one_right_result_is_refused(family, changes):
    check_length(makers.config(family, **changes), 64)
    with pytest.raises(UserError, match="--max-length 64"):
        check_length(makers.config(family, **changes), 65)


def test_pickled_weights_are_not_read(tmp_path):
    makers.config().save_pretrained(tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled"):
        load_model(tmp_path, Head(3))


def test_the_value_is_the_softmax_of_class_one():
    logits = torch.randn(20, 3) * 3
    torch.testing.assert_close(log_odds(logits).sigmoid(), logits.softmax(-1)[:, 1])


def test_dropout_follows_the_seed_and_not_the_packing(value_model):
    model = load_model(value_model)
    alone = tree_logits(model, [[9, 8, 7]], dropout=0.5, seed=1)[0]
    torch.testing.assert_close(tree_logits(model, [[6, 6], [9, 8, 7]], dropout=0.5, seed=1)[1], alone)
    assert not torch.allclose(tree_logits(model, [[9, 8, 7]], dropout=0.5, seed=2)[0], alone)


def test_dropout_drops_its_share_and_keeps_the_mean(value_model):
    model, seen = load_model(value_model), []
    model.score[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    for dropout in (0.0, 0.25):
        tree_logits(model, [np.arange(250)], dropout=dropout)
    mask = seen[1] / seen[0]
    assert float((mask == 0).float().mean()) == pytest.approx(0.25, abs=0.02)
    assert float(mask.mean()) == pytest.approx(1, abs=0.03)


def test_what_the_backward_pass_keeps_grows_linearly_with_length(value_model):
    model = load_model(value_model).train()

    def kept(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            tree_logits(model, [[7] * length, [7] * (length // 2) + [8] * length])
        return sum(sizes)

    assert kept(2048) < 4.1 * kept(512)


def test_loaded_weights_are_aligned_and_do_not_depend_on_their_file(tmp_path):
    folder = makers.save_lm(tmp_path)
    model = load_model(folder, Head(3))
    before = tree_logits(model, [np.arange(9)])[0]
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert torch.equal(tree_logits(model, [np.arange(9)])[0], before)
    assert {parameter.data_ptr() % 64 for parameter in model.parameters()} == {0}
