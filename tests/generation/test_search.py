import json

import pytest

from tests import launch, makers
from verifier import Score, Scorer
from verifier.generation.beam_search import beam_search, stopping_point
from verifier.generation.config import SearchConfig
from verifier.generation.policies.base import Continuation
from verifier.generation.problems import Problem

pytestmark = pytest.mark.usefixtures("forked_graders")


class Digits:
    """A policy whose blocks are one token each, 1 to n, and which ends after three."""

    def generate(self, requests):
        return [[Continuation([i + 1], ended=len(r.ids) == 3) for i in range(r.n)] for r in requests]


class Sums:
    def details(self, prompts, completions, token_values, references):
        values = [(ids.cumsum() / 100).tolist() for ids in completions]
        return [Score(row[-1], (), token_values=row) for row in values]


def config(**settings):
    return SearchConfig(policy="", data_path="", output_path=None, model_path="", **{"block_size": 1} | settings)


def search(reply_limit=9, **settings):
    return beam_search([Problem(0, "", "", None, [0], reply_limit)], Digits(), Sums(), config(**settings))


def test_the_best_blocks_of_all_beams_are_kept():
    (tree,) = search(num_blocks=6, beam_width=3)
    assert [(beam.ids, beam.ended) for beam in tree.beams] == [([3, 3, 3], True)] * 2
    assert tree.generated == 3 * 6


def test_trees_share_out_the_beams_and_the_length_limit_closes_them():
    trees = search(num_blocks=8, beam_width=2, num_trees=2, reply_limit=2)
    assert [[(beam.ids, beam.ended) for beam in tree.beams] for tree in trees] == [[([2, 2], False)] * 2] * 2


def test_a_roll_out_is_stopped_once_its_value_has_stayed_low():
    (tree,) = search(num_blocks=2, beam_width=1, stop_below=0.5, stop_patience=2)
    assert [(beam.ids, beam.stopped, beam.ended) for beam in tree.beams] == [([1, 1], True, False)] * 2
    assert tree.generated == 4
    rule = config(block_size=2, stop_below=0.5, stop_patience=3)
    assert stopping_point([0.1, 0.1, 0.9, 0.1, 0.1, 0.1, 0.1], rule) == 6
    assert stopping_point([0.1, 0.1, 0.9, 0.1, 0.1, 0.1], rule) is None  # It has ended by then.


@pytest.fixture(scope="module")
def settings(sorter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    launch.command("collect", **sorter, output_path=folder / "data.jsonl", num_roll_ins=2)
    launch.command(
        "train",
        model_path=sorter["policy"],
        data_path=folder / "data.jsonl",
        output_dir=folder / "run",
        num_steps=2,
        total_batch_size=8,
    )
    return sorter | {"model_path": folder / "run", "num_blocks": 6, "beam_width": 2, "block_size": 3}


def run(tmp_path, **settings):
    launch.command("search", output_path=tmp_path / "out.jsonl", **settings)
    return makers.read_jsonl(tmp_path / "out.jsonl"), json.loads((tmp_path / "out.summary.json").read_text())


def test_the_output_is_scored_text_that_the_summary_and_evaluate_agree_with(settings, tmp_path, capsys):
    rows, summary = run(tmp_path, **settings)
    scorer = Scorer.from_pretrained(settings["model_path"], cache_gib=0)
    for row in rows:
        # A control token that the policy really wrote is one again only after a rendered prompt.
        prompts = [f"<|user|>{row['prompt']}<|assistant|>" if "<|" in x else row["prompt"] for x in row["completions"]]
        values = scorer.score(prompts, row["completions"], finished=row["finished"])
        assert row["value"] == pytest.approx(values, abs=1e-5)
        assert [label == 1 for label in row["labels"]] == [text == row["answer"] for text in row["completions"]]
    assert summary["best_of_n"] == pytest.approx(sum(row["labels"][row["best"]] == 1 for row in rows) / 12)
    assert summary["search_tokens"] == pytest.approx(12 * 6 * 7, rel=0.1) == summary["plain_tokens"]
    assert "plain majority vote" in capsys.readouterr().out
    launch.command("evaluate", data_path=tmp_path / "out.jsonl", output_dir=tmp_path)
    evaluated = json.loads((tmp_path / "summary.json").read_text())
    assert evaluated["weighted_majority"]["3"] == pytest.approx(summary["weighted_majority"])


def test_stopping_everything_saves_the_later_blocks_and_loses_every_correct_roll_out(settings, tmp_path):
    rows, summary = run(tmp_path, **settings | {"temperature": 0.3}, stop_below=1)
    assert {(*row["stopped"], *row["labels"]) for row in rows} == {(True, True, True, 2, 2, 2)}
    assert summary["search_tokens"] == summary["plain_tokens"] - summary["stop_tokens_saved"] == 12 * 6 * 3
    assert summary["stop_correct_lost"] == summary["plain_correct"] > 0


@pytest.mark.parametrize("name", ["out.jsonl", "out.summary.json"])
def test_neither_output_is_written_over_the_problems(settings, tmp_path, capsys, name):
    data = makers.write_jsonl(tmp_path / name, rows := makers.read_jsonl(settings["data_path"]))
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, **settings | {"data_path": data})
    assert "would replace the input" in capsys.readouterr().err and makers.read_jsonl(data) == rows


def test_an_earlier_output_and_its_summary_are_set_aside(settings, tmp_path):
    rows, summary = run(tmp_path, **settings, max_problems=2)
    run(tmp_path, **settings, max_problems=1)
    assert makers.read_jsonl(tmp_path / ".out.jsonl.old-1") == rows
    assert json.loads((tmp_path / ".out.summary.json.old-1").read_text()) == summary


def test_problems_with_no_gold_answer_are_solved_too(settings, tmp_path):
    data = makers.write_jsonl(tmp_path / "p.jsonl", [{"problem": "654321"}])
    (row,), summary = run(tmp_path, **settings | {"data_path": data, "grader": "math"})
    assert row["completions"][row["voted"]].isdigit() and "labels" not in row and "majority" not in summary
