"""The recipe that runs the whole method, with a tiny policy."""

import json
import re
import subprocess
import sys
from collections import Counter

import problems
import pytest
import run as recipe
import torch
import transformers
from cpu_speedup import share_prefixes
from results import Result, table
from train_policy import Judge, latest_checkpoint
from trl.trainer.utils import add_fused_lm_head

from tests import makers

IDS = torch.tensor([[5, 7, 8, 9, 10, 5], [5, 7, 8, 9, 10, 5], [5, 7, 8, 9, 5, 5], [7, 8, 11, 12, 13, 14]])
MASK = torch.tensor([[0, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1]])
"""Prompts take three columns, and replies the other three."""


def test_answers_are_right_and_no_two_splits_share_a_sum():
    numbers = []
    for split in ("train", "validation", "test"):
        numbers.append(set())
        for problem in problems.make_problems(split, 300):
            text = problem["prompt"][-1]["content"]
            a, b = map(int, re.findall(r"\d+", text))
            assert int(problem["answer"]) == (a + b if " more." in text else a - b)
            numbers[-1].add(frozenset((a, b)))
    assert sum(map(len, numbers)) == len(set.union(*numbers)) == 116


def test_the_judge_takes_the_last_number_of_a_finished_reply():
    tokenizer = makers.tokenizer()
    replies = ["3 + 4 = 7 cats.<end>", "7 - 4 = 3.<end>", "It is -7.<end>", "It is 7.5<end>", "3 + 4 = 7", "No.<end>"]
    assert Judge(tokenizer)(tokenizer(replies)["input_ids"], ["7"] * 6) == [1, 0, 0, 0, 0, 0]


def test_sharing_prefixes_changes_neither_trls_log_probabilities_nor_their_gradient(lm):
    labels, found = IDS.masked_fill((MASK == 0) | (torch.arange(6) < 3), -100), []
    for shared in (False, True):
        model = transformers.AutoModelForCausalLM.from_pretrained(lm)
        add_fused_lm_head(model, 0.7, outputs=("log_probs", "entropy"))
        if shared:
            share_prefixes(model, 0.7)
        output = model(input_ids=IDS, attention_mask=MASK, labels=labels, fused_lm_head=True)
        (output.log_probs * torch.arange(20).view(4, 5)).sum().backward()
        found.append([output.log_probs, output.entropy, *(weight.grad for weight in model.parameters())])
    for plain, shared in zip(*found, strict=True):
        torch.testing.assert_close(shared, plain, atol=1e-3, rtol=1e-4)


def test_sharing_prefixes_samples_what_transformers_would(lm):
    plain, shared = (transformers.AutoModelForCausalLM.from_pretrained(lm) for _ in range(2))
    prompts = {"input_ids": IDS[:, :3], "attention_mask": MASK[:, :3]}
    stop = plain.generate(**prompts, max_new_tokens=3)[0, -1].item()  # Some rows end early.
    settings = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=[stop], pad_token_id=makers.END)
    share_prefixes(shared, 1e-5)
    assert torch.equal(*(model.generate(**prompts, generation_config=settings) for model in (plain, shared)))

    share_prefixes(shared, 0.2)
    torch.manual_seed(0)
    settings.max_new_tokens, prompt = 1, IDS[3:, :3].expand(4000, 3)
    counts = Counter(shared.generate(prompt, torch.ones_like(prompt), settings)[:, -1].tolist())
    expected = (plain(prompt[:1]).logits[0, -1] / 0.2).softmax(0).tolist()
    assert [counts[token] / 4000 for token in range(len(expected))] == pytest.approx(expected, abs=0.025)


def test_the_table_gives_the_gain_the_verdicts_and_an_interval_paired_by_seed():
    accuracies = {"judge": (0.7, 0.7, 0.7), "audited": (0.5, 0.6, 0.7), "constant": (0.41, 0.5, 0.59)}
    results = {name: [Result(x, [], [3, 4]) for x in seeds] for name, seeds in accuracies.items()}
    row = table(results, 0.2, {"audited": 2000}).splitlines()[4]
    # The leads are 9, 10 and 11, and Student's t with two degrees of freedom is 4.303: 10 ± 4.303 / √3.
    expected = ["the verifier, audited", "60.0% (50.0, 60.0, 70.0)", "80%", "7", "2,000", "+10.0 (+7.5, +12.5)"]
    assert [cell.strip() for cell in row.strip("|").split("|")] == expected


def test_a_folder_with_other_work_or_other_settings_is_refused(tmp_path):
    for _ in range(2):
        recipe.claim_folder(recipe.Config(output_dir=tmp_path / "run"))
    for config in (recipe.Config(output_dir=tmp_path), recipe.Config(output_dir=tmp_path / "run", num_steps=3)):
        with pytest.raises(SystemExit, match="pass --output-dir"):
            recipe.claim_folder(config)


def test_a_checkpoint_that_was_cut_short_is_passed_over(tmp_path):
    for step in (5, 10, 15, 20):
        (tmp_path / f"checkpoint-{step}").mkdir()
    for step in (5, 10):
        transformers.TrainerState(global_step=step).save_to_json(tmp_path / f"checkpoint-{step}/trainer_state.json")
    (tmp_path / "checkpoint-15/trainer_state.json").write_text('{"global')
    path, state = latest_checkpoint(tmp_path)
    assert (path, state.global_step) == (str(tmp_path / "checkpoint-10"), 10)


def save_guessing_policy(folder):
    """It has learnt to reply with a number."""
    torch.manual_seed(0)
    model, tokenizer = transformers.AutoModelForCausalLM.from_config(makers.config()), makers.tokenizer()
    chats = [[*x["prompt"], {"role": "assistant", "content": x["answer"]}] for x in problems.make_problems("train", 12)]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    in_reply = (batch["input_ids"] == makers.ASSISTANT).cumsum(1) * batch["attention_mask"]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(30):
        model(**batch, labels=batch["input_ids"].masked_fill(in_reply == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_it_runs_every_reward_to_a_picture_and_resumes(tmp_path):
    out = tmp_path / "out"
    command = [
        sys.executable,
        recipe.__file__,
        "--model",
        save_guessing_policy(tmp_path / "policy"),
        "--output-dir",
        out,
    ]
    command += ["--num-problems", "12", "--num-steps", "2", "--runs", *recipe.TITLES]
    said = subprocess.check_output(command, text=True)
    results = {path.parent.name[:-2]: Result(**json.loads(path.read_text())) for path in out.glob("grpo/*/test.json")}
    verdicts = {name: result.total_verdicts for name, result in results.items()}
    assert (verdicts["judge"], verdicts["alone"], verdicts["stopped"]) == (64, 0, 32)
    assert all(0 < verdicts[name] < 32 for name in ("audited", "dense", "no-reference", "constant"))
    assert len({result.accuracy[0] for result in results.values()}) == 1  # One seed gives one first batch.
    assert all(title in said for title in recipe.TITLES.values()) and (out / "test.png").stat().st_size

    (out / "grpo/audited-0/test.json").unlink()  # as if it had been killed after its last step
    again = subprocess.check_output(command, text=True)
    assert Result(**json.loads((out / "grpo/audited-0/test.json").read_text())) == results["audited"]
    assert "verifier train" not in again and "judge-0" not in again
