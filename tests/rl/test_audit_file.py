"""The file of judged roll-outs, and judges whose scale is not 0 to 1."""

import pickle
import resource
import signal

import numpy as np
import pytest
from transformers import TrainerState

from tests import agent, launch, makers
from tests.rl.test_audit import judge, roll_outs
from verifier import Scorer
from verifier.rl._policy_tokenizer import as_turns
from verifier.rl.trl import VerifierReward

pytestmark = pytest.mark.filterwarnings("ignore:the (verifier|audit's share|judge has|reward cannot see)")


def test_it_redoes_the_estimate_reads_as_it_was_scored_and_trains_with_no_flag(value_model, lm, tmp_path):
    path, batch = tmp_path / "new/audited.jsonl", roll_outs(40, 0.5)
    reward = VerifierReward(value_model, judge=judge, audit_share=0.5, audit_path=path, audit_seed=0)
    ids = [makers.tokenizer().encode(reply + "<end>" * (i % 4 > 0)) for i, reply in enumerate(batch["completions"])]
    columns = {"labels": ["x"] * 40, "system": ["metric"] * 40, "level": np.arange(40), "env": [object()] * 40}
    reward, state = pickle.loads(pickle.dumps(reward)), TrainerState(global_step=9)
    given = reward(**batch, **columns, completion_ids=ids, trainer_state=state)
    rows = makers.read_jsonl(path)
    assert 10 < len(rows) < 30 and {row["label"] for row in rows} == {0, 1, 2} and {row["step"] for row in rows} == {9}
    assert all(row["label"] == (row["completion"] == "7" if row["finished"] else 2) for row in rows)
    redone = [row["value"] + (row["verdict"] - row["value"]) / row["p"] for row in rows]
    assert redone == pytest.approx([given[row["level"]] for row in rows])
    assert {"answer": "7", "input_labels": "x", "input_system": "metric"}.items() < rows[0].items()
    assert not rows[0].keys() & {"env", "completion_ids", "trainer_state"}

    unscored = makers.write_jsonl(tmp_path / "in.jsonl", [{k: x[k] for k in x if k != "value"} for x in rows])
    launch.command("score", model_path=value_model, data_path=unscored, output_path=tmp_path / "out.jsonl")
    again = [row["value"] for row in makers.read_jsonl(tmp_path / "out.jsonl")]
    assert again == pytest.approx([row["value"] for row in rows], abs=1e-5)
    launch.command("train", model_path=lm, data_path=path, eval_every=0, num_steps=1, output_dir=tmp_path / "run")
    assert (tmp_path / "run/model_1").exists()


@pytest.mark.parametrize(
    ("verdicts", "labels", "accuracy"),
    [([2, 0, 1], [1, 0, 0], 0.5), ([1, -1, -1, 0], [1, 0, 0, 0], 0.25), ([0.9, 0.3], [1, 0], 0.6)],
)
def test_a_judge_on_any_scale_gives_its_rewards_and_labels_of_0_or_1(tmp_path, verdicts, labels, accuracy):
    path, logged = tmp_path / "a.jsonl", {}
    reward = VerifierReward("constant", judge=lambda **_: verdicts, audit_share=1, audit_path=path)
    assert reward(**roll_outs(len(verdicts), 1), log_metric=logged.__setitem__) == pytest.approx(verdicts)
    assert [(row["verdict"], row["label"]) for row in makers.read_jsonl(path)] == list(
        zip(verdicts, labels, strict=True)
    )
    assert logged["audit/true_accuracy"] == pytest.approx(accuracy)


def test_it_keeps_the_tags_that_the_verifier_read_and_the_stacks_text_has_lost(agent_model, tmp_path):
    options = {"judge": lambda **_: [1], "audit_share": 1, "audit_path": tmp_path / "a.jsonl"}
    reward = VerifierReward(agent_model, agent.tokenizer(), **options)
    reward([agent.ASK], [agent.REPLY], [agent.tokenizer().encode("<a>Five.<|im_end|>")])
    assert makers.read_jsonl(tmp_path / "a.jsonl")[0]["completion"] == "<a>Five."


@pytest.mark.parametrize("between", [["tool"], ["tool", "tool"], ["user"]])
def test_a_stream_of_ids_becomes_the_turns_that_give_those_ids(value_model, between):
    chat = [{"role": role, "content": f"{i}!"} for i, role in enumerate(["assistant", *between] * 2 + ["assistant"])]
    for tokenizer in (agent.tokenizer(), makers.tokenizer()):
        text = tokenizer.apply_chat_template(agent.ASK + chat, tokenize=False).replace("<think>\n\n</think>\n\n", "")
        ids = tokenizer.encode(text[text.index("0!") :].rstrip())
        assert as_turns(tokenizer, ids) == chat
    scorer = Scorer.from_pretrained(value_model)
    assert scorer.score([agent.ASK], [chat]) == pytest.approx(scorer.score([agent.ASK], [ids]), abs=1e-5)
    spelled = [tokenizer.convert_tokens_to_ids(x) for x in "a<end><user>b<end><assistant>c"]
    assert as_turns(tokenizer, spelled) is None


def test_an_audits_file_is_continued_and_any_other_is_left_alone(tmp_path):
    for _ in range(2):
        VerifierReward("constant", judge=judge, audit_share=1, audit_path=tmp_path / "a.jsonl")(**roll_outs(1, 1))
    assert len(makers.read_jsonl(tmp_path / "a.jsonl")) == 2
    with pytest.raises(ValueError, match="not an audit's file"):
        VerifierReward("constant", judge=judge, audit_path=makers.write_jsonl(tmp_path / "b.jsonl", [{"prompt": "q"}]))


def test_a_full_disk_leaves_whole_rows_fails_every_call_and_loses_nothing(tmp_path):
    path = tmp_path / "a.jsonl"
    reward = VerifierReward("constant", judge=judge, audit_share=1, audit_path=path)
    reward(**roll_outs(3, 1))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 200, limits[1]))
    try:
        for count in (5, 0):
            with pytest.raises(RuntimeError, match=f"cannot append to {path}"):
                reward(**roll_outs(count, 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(makers.read_jsonl(path)) == 3
    reward(**roll_outs(1, 1))
    assert len(makers.read_jsonl(path)) == 9
