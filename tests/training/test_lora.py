import numpy as np
import pytest
import torch

from tests import makers
from tests.launch import column, weights
from tests.models.test_value_model import tree_logits
from verifier.models.io.storage import load_model
from verifier.training.step.lora import add_adapters, merged


@pytest.mark.parametrize("dora", [False, True])
def test_merged_weights_compute_what_peft_does(value_model, dora):
    model = load_model(value_model)
    add_adapters(model, 4, dora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    plain = makers.PaperModel.from_pretrained(value_model)
    plain.load_state_dict(merged(model.state_dict()))
    torch.testing.assert_close(tree_logits(model, [np.arange(20)])[0], makers.plain_logits(plain, np.arange(20)))


@pytest.mark.parametrize("changes", [{"lora_rank": 2}, {"use_dora": True}])
def test_adapters_and_the_head_train_and_the_folder_is_an_ordinary_one(train, value_model, tokens_file, changes):
    run = train(model_path=value_model, validation_data_path=tokens_file, eval_size=20, **changes)
    before, after = weights(value_model), weights(run / "model_6")
    assert before.keys() == after.keys()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if name.startswith("score") or name.endswith("proj.weight")}
    loss = makers.padded_loss(
        makers.PaperModel.from_pretrained(run / "model_6"), makers.triples(makers.read_jsonl(tokens_file))
    )
    assert column(run, "val/loss")[-1] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("ranks", "changes"), [(2, {"activation_gib": 0}), (1, {"lora_rank": 2})])
def test_frozen_layers_and_the_embedding_stay_as_they_were(train, value_model, ranks, changes):
    before = weights(value_model)
    after = weights(train(ranks, model_path=value_model, freeze_layers=1, **changes) / "model_6")
    for name in before:
        if name.endswith(("proj.weight", "embed_tokens.weight")):
            assert torch.equal(before[name], after[name]) != ("layers.1." in name), name


def test_pairs_teach_a_ranking(train, tmp_path):
    rows = [{"prompt": f"q{i}", "completions": ["so yes", "so no", "so um"], "labels": [1, 0, 2]} for i in range(20)]
    run = train(
        data_path=makers.write_jsonl(tmp_path / "d.jsonl", rows), train_bt_model=True, num_steps=20, max_lr=1e-2
    )
    assert column(run, "train/loss")[0] == pytest.approx(np.log(2), abs=0.05)
    assert column(run, "val/loss")[-1] < 0.1
    assert column(run, "val/auroc_within")[-1] == 1
