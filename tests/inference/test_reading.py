"""A value is read only where the head was trained, by every route."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests import agent, launch, makers
from tests.chats import DIALECTS, random_chat
from verifier import Client, Scorer, Trainer
from verifier.data.example import Example, Span
from verifier.objectives import Outcome, Targets
from verifier.rl.arbor import VerifierBatches
from verifier.rl.trl import VerifierReward

RELEASED = Path(__file__).parents[1] / "released/5d08b6b"
STEPS = ["Add.", "2 twice.", "4"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return agent.save_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def url(model):
    job, url = launch.serve(model_path=model)
    yield url
    job.kill()


def split(chat):
    first = [message["role"] for message in chat].index("assistant")
    return chat[:first], chat[first:]


def scored(tmp_path, model, rows, **flags):
    data = makers.write_jsonl(tmp_path / "in.jsonl", rows)
    launch.command("score", model_path=model, data_path=data, output_path=tmp_path / "out.jsonl", **flags)
    return makers.read_jsonl(tmp_path / "out.jsonl")


def test_turns_after_the_policys_last_reply_change_no_value_by_any_route(model, url, tmp_path):
    rng, scorer, trainer = random.Random(0), Scorer.from_pretrained(model), Trainer.from_pretrained(model)
    chats = [random_chat(rng) for _ in range(12)]
    longer = [
        chat + [{"role": rng.choice(["user", "tool", "exit"]), "content": "Thanks."}] * rng.randint(1, 2)
        for chat in chats
    ]
    prompts, completions = map(list, zip(*map(split, longer), strict=True))
    plain = [split(chat)[1] for chat in chats]
    expected = [values[-1] for values in scorer.token_values(prompts, plain)]
    ids = [[*agent.tokenizer().encode("Five.<|im_end|>"), *agent.tokenizer().encode("\n<|im_start|>user\nOK")]]
    routes = {
        "Scorer": scorer.score(prompts, completions),
        "turns": [values[-1] for values in scorer.turn_values(prompts, completions)],
        "probabilities": [classes[1] for classes in scorer.probabilities(prompts, completions)],
        "with token values": [x.value for x in scorer.details(prompts, completions, token_values=True)],
        "Trainer": trainer.scorer().score(prompts, completions),
        "server": Client(url).score(prompts, completions),
        "file": [row["value"] for row in scored(tmp_path, model, [{"messages": chat} for chat in longer])],
        "TRL": VerifierReward(scorer)(prompts, completions),
        "Arbor": [VerifierBatches(scorer)(x, [y])[0]["reward"] for x, y in zip(prompts, completions, strict=True)],
    }
    for route, values in routes.items():
        assert values == pytest.approx(expected, abs=1e-5), route
    labels = [i % 2 for i in range(len(chats))]
    assert trainer.evaluate(prompts, completions, labels) == pytest.approx(
        trainer.evaluate(prompts, plain, labels), abs=1e-5
    )

    five = pytest.approx([agent.value(model, messages=prompts[0])], abs=1e-5)
    for tail in ("", "<|im_end|>\n<|im_start|>assistant\n"):
        answered, with_tail = [[*agent.REPLY, *agent.ASK]], [ids[0] + agent.tokenizer().encode(tail)]
        assert VerifierReward(scorer, agent.tokenizer())(prompts[:1], answered, with_tail) == five
        by_messages = pytest.approx(scorer.score(prompts[:1], [agent.REPLY]), abs=1e-5)
        assert (
            VerifierReward(scorer)(prompts[:1], [[*agent.REPLY, {"role": "user", "content": "OK"}]], with_tail)
            == by_messages
        )


@pytest.mark.parametrize("flags", [{}, {"token_values": True}, {"max_length": 12}])
def test_masked_ids_after_the_last_trained_token_change_no_value_even_past_the_limit(value_model, tmp_path, flags):
    rng, rows, expected, oracle = np.random.default_rng(0), [], [], makers.PaperModel.random()
    for _ in range(20):
        roll_in, roll_out, tail = (rng.integers(6, 200, rng.integers(1, most)).tolist() for most in (5, 8, 30))
        mask = [*rng.integers(2, size=len(roll_out) - 1).tolist(), 1, *[0] * len(tail)]
        rows.append({"roll_in_ids": [roll_in], "roll_outs_ids": [roll_out + tail], "roll_outs_mask": [mask]})
        expected.append(makers.plain_values(oracle, roll_in, roll_out)[-1])
    assert [row["value"][0] for row in scored(tmp_path, value_model, rows, **flags)] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_turns_value_is_at_its_last_token(model, url, tmp_path, dialect):
    chat = random_chat(random.Random(3), replies=4)
    (row,) = scored(
        tmp_path, model, [{"chat": DIALECTS[dialect](chat)}], messages_key="chat", turns=True, token_values=True
    )
    tokens = zip(row["token_values"], row["token_texts"], row["token_mask"], strict=True)
    expected = pytest.approx([value for value, text, written in tokens if written and text == "<|im_end|>"], abs=1e-5)
    assert row["turn_values"] == expected and len(row["turn_values"]) == 4 and row["turn_values"][-1] == row["value"]
    roll_out = [[DIALECTS[dialect](part)] for part in split(chat)]
    assert Scorer.from_pretrained(model).turn_values(*roll_out)[0] == expected
    assert Client(url).turn_values(*roll_out)[0] == expected


def train(lm, folder, rows, **flags):
    data = makers.write_jsonl(folder / "train.jsonl", rows)
    launch.command(
        "train", model_path=lm, data_path=data, output_dir=folder / "run", num_steps=1, eval_every=0, **flags
    )
    return folder / "run"


@pytest.mark.filterwarnings("ignore:this model was trained only at")
@pytest.mark.parametrize("made", ["today", "exported", "by the last release"])
def test_a_step_models_value_is_its_last_steps(lm, tmp_path, made):
    folder = RELEASED / "run_steps"
    if made != "by the last release":
        folder = train(lm, tmp_path, [{"prompt": "2+2?", "completions": STEPS, "labels": [1, 1, 0]}], steps=True)
    if made == "exported":
        launch.command("export", model_path=folder, output_dir=(folder := tmp_path / "export"), to="transformers")
        assert "last step" in (folder / "README.md").read_text()
    scorer, text = Scorer.from_pretrained(folder), "\n\n".join(STEPS)
    *_, at_last_character, at_end_token = scorer.token_values(["2+2?"], [text])[0]
    assert abs(at_last_character - at_end_token) > 1e-5
    (score,) = scorer.details(["2+2?"], [STEPS], steps=True)
    assert score.value == score.step_values[-1] == pytest.approx(at_last_character, abs=1e-6)
    forms = [text, [{"role": "assistant", "content": text}], makers.tokenizer().encode(text + "<end>")]
    assert scorer.score(["2+2?"] * 3, forms) == pytest.approx([at_last_character] * 3, abs=1e-6)


def test_one_label_for_a_solution_of_steps_trains_the_end_token(lm, tmp_path):
    scorer = Scorer.from_pretrained(
        train(lm, tmp_path, [{"prompt": "q", "completions": STEPS, "labels": 1}], steps=True)
    )
    (score,) = scorer.details(["q"], [STEPS], steps=True, token_values=True)
    assert score.value == score.token_values[-1]


class LastToken(Outcome):
    def targets(self, examples, paths):
        return Targets.of([path[-1:] for path in paths], [example.labels[-1:] for example in examples])


@pytest.mark.parametrize("options", [{"train_bt_model": True}, {"objective": LastToken}])
def test_values_at_untrained_tokens_come_with_a_warning(lm, tmp_path, capsys, recwarn, options):
    trainer = Trainer.from_pretrained(lm, **options)
    trainer.step(["q", "q"], ["a", "b"], [0, 1])
    trainer.save(tmp_path / "model")
    scorer = Scorer.from_pretrained(tmp_path / "model")
    recwarn.clear()
    scorer.score(["q"], ["a"])
    assert not recwarn
    with pytest.warns(UserWarning, match="trained only at each roll-out's last token"):
        scorer.token_values(["q"], ["a"])
    problems = makers.write_jsonl(tmp_path / "problems.jsonl", [{"prompt": "q"}])
    sizes = {"num_blocks": 2, "block_size": 2, "max_length": 10, "grader": "exact"}
    launch.command(
        "search",
        policy=lm,
        model_path=tmp_path / "model",
        data_path=problems,
        output_path=tmp_path / "out.jsonl",
        **sizes,
    )
    assert "last token, so a search" in capsys.readouterr().out


def test_a_server_passes_the_warning_on():
    job, url = launch.serve(model_path=RELEASED / "run_pairwise")
    try:
        with pytest.warns(UserWarning, match="trained only at each roll-out's last token"):
            Client(url).token_values(["q"], ["a"])
    finally:
        job.kill()


def test_a_linear_head_that_learnt_logits_is_read_as_logits(lm, tmp_path):
    trainer = Trainer.from_pretrained(lm, head="linear", objective=Outcome, max_lr=0.01)
    trainer.step(["q"], ["a"], [0])
    trainer.save(tmp_path / "model")
    ids = makers.tokenizer().encode("<s><user>q<end>\n<assistant>a<end>")
    logit = AutoModelForTokenClassification.from_pretrained(tmp_path / "model")(torch.tensor([ids])).logits[0, -1, 0]
    assert logit < 0
    assert Scorer.from_pretrained(tmp_path / "model").score(["q"], ["a"]) == pytest.approx(
        [logit.sigmoid().item()], abs=1e-5
    )


def test_scoring_starts_from_the_trainings_length_and_keeps_the_ending(lm, tmp_path, capsys):
    run = train(lm, tmp_path, [{"prompt": "q", "completion": "a" * 30, "label": 1}], max_length=20)
    prompt, completion = [6, 7], list(range(10, 50))
    (cut,) = Scorer.from_pretrained(run, overlong="truncate").details([prompt], [completion])
    whole = Scorer.from_pretrained(run)
    assert cut.truncated and [cut.value] == pytest.approx(whole.score([prompt], [completion[-18:]]), abs=1e-6)
    assert whole.score([prompt], [completion]) and "longer than the 20 tokens" in capsys.readouterr().out

    old = shutil.copytree(RELEASED / "run_outcome/model_3", tmp_path / "old")
    state = json.loads((old / "run_state.json").read_text())
    (old / "run_state.json").write_text(json.dumps(state | {"settings": state["settings"] | {"max_length": 65536}}))
    with pytest.raises(ValueError, match="limit of 65536"):
        Scorer.from_pretrained(old).score([prompt], [[6] * 70000])


def test_the_middle_goes_in_whole_turns(model):
    prompt, turns = split(random_chat(random.Random(1), replies=6))
    starts = [i for i, message in enumerate(turns) if message["role"] == "assistant"]
    whole = Scorer.from_pretrained(model)
    fitting = len(agent.prompt_ids(prompt)) + len(whole.token_values([prompt], [turns[starts[4] :]])[0])
    for limit in (fitting, fitting + 5):
        scorer = Scorer.from_pretrained(model, max_length=limit, overlong="truncate")
        (score,) = scorer.details([prompt], [[*turns, {"role": "user", "content": "Thanks."}]], turns=True)
        expected = [None] * 4 + whole.turn_values([prompt], [turns[starts[4] :]])[0]
        assert score.truncated and score.turn_values == pytest.approx(expected, abs=1e-5)


def test_steps_keep_their_labels_when_the_middle_goes():
    steps = Example(np.arange(12), 2, (Span(3, 4, 0), Span(6, 7, 1), Span(10, 11, 0)), stepwise=True).cut(10, "middle")
    assert steps.ids.tolist() == [0, 1, *range(4, 12)]
    assert (steps.ids[steps.labelled].tolist(), steps.labels.tolist()) == ([6, 10], [1, 0])


def test_training_with_the_middle_dropped_equals_training_on_what_is_left(lm):
    prompts, completions, labels = [[6, 7]] * 3, [[8] * 9 + [9, 10, 11], [8] * 7 + [12, 13], [8, 8]], [1, 0, 1]
    cut = Trainer.from_pretrained(lm, max_length=6, truncation="middle").step(prompts, completions, labels)
    short = Trainer.from_pretrained(lm).step(prompts, [ids[-4:] for ids in completions], labels)
    assert (cut["train/loss"], cut["train/norm"]) == pytest.approx((short["train/loss"], short["train/norm"]))


def test_fractions_for_steps_end_in_the_outcome_and_a_2_beside_fractions_is_refused(lm, tmp_path, capsys):
    train(lm, tmp_path, [{"prompt": "q", "completions": STEPS, "labels": [0.25, 0.75, 1]}], steps=True, num_labels=1)
    assert "100% correct" in capsys.readouterr().out
    trainer = Trainer.from_pretrained(lm, num_labels=1)
    with pytest.raises(ValueError, match="another scale"):
        trainer.step(["q"] * 3, ["a", "b", "c"], [0, 0.5, 2.0])
    trainer.step(["q"] * 3, ["a", "b", "c"], [0, 0.5, "unfinished"])
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(SystemExit):
        train(lm, tmp_path, [{"prompt": "q", "completion": "a", "label": x} for x in (0, 0.5, 2.0)], num_labels=1)
    assert "row 3" in capsys.readouterr().err


def test_a_turns_value_is_that_of_the_chat_cut_there(model):
    scorer, turns = Scorer.from_pretrained(model), [*agent.REPLY, *agent.ASK] * 2 + agent.REPLY
    cut = scorer.score([agent.ASK] * 3, [turns[:1], turns[:3], turns])
    assert scorer.turn_values([agent.ASK], [turns])[0] == pytest.approx(cut, abs=1e-5)


def test_a_stock_classifier_reads_what_its_template_writes_for_the_chat(tmp_path):
    config = makers.config("qwen3", num_labels=1, pad_token_id=makers.VOCABULARY - 1)
    (stock := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path / "rm")
    agent.tokenizer().save_pretrained(tmp_path / "rm")
    chats = [agent.ASK + agent.REPLY, *(random_chat(random.Random(seed)) for seed in range(5))]
    rows = [{"prompt": "Roll a die.", "completion": "Five."}, *({"messages": chat} for chat in chats)]
    expected = [
        stock(agent.tokenizer().apply_chat_template(chat, return_tensors="pt")["input_ids"]).logits.sigmoid().item()
        for chat in [chats[0], *chats]
    ]
    found = scored(tmp_path, tmp_path / "rm", rows, turns=True, token_values=True)
    assert [row["value"] for row in found] == pytest.approx(expected, abs=1e-5)
    for row, chat in zip(found[1:], chats, strict=True):
        assert len(row["turn_values"]) == sum(message["role"] == "assistant" for message in chat)


def test_a_head_under_another_name_is_loaded_or_named(lm, tmp_path, capsys):
    folder, head = shutil.copytree(lm, tmp_path / "rm"), torch.nn.Linear(32, 1)
    save_file({f"v_head.summary.{x}": y for x, y in head.state_dict().items()}, folder / "value_head.safetensors")
    ids = makers.tokenizer().encode("<s><user>q<end>\n<assistant>a<end>\n")
    expected = head(AutoModel.from_pretrained(lm)(torch.tensor([ids])).last_hidden_state[0, -1]).sigmoid().item()
    assert Scorer.from_pretrained(folder).score(["q"], ["a"]) == pytest.approx([expected], abs=1e-5)

    save_file({"regression_layer.weight": torch.zeros(5, 32)}, folder / "value_head.safetensors")
    (folder / "reward_head.pt").touch()
    with pytest.raises(ValueError, match=r"regression_layer\.weight, reward_head\.pt"):
        Scorer.from_pretrained(folder)
    Trainer.from_pretrained(folder)
    assert "reward_head.pt), so a new head" in capsys.readouterr().out
