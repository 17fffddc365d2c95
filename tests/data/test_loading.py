import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pytest

from tests import makers
from verifier.data.batching import token_table
from verifier.data.batching.dataset import load_roll_outs
from verifier.data.batching.token_table import open_token_table
from verifier.data.columns import Columns
from verifier.data.io.sources import open_splits
from verifier.data.render.prompt_format import PromptFormat
from verifier.runtime.errors import UserError

FORMAT = PromptFormat(makers.tokenizer(), {})
GOOD = {"roll_in_ids": [[6], [6]], "roll_outs_ids": [[7], [8]], "labels": [0, 1]}
GROUPED = [
    {"prompt": "1+1?", "completions": ["2", "3", "um"], "labels": [1, 0, 2]},
    {"prompt": "2+2?", "completions": ["4"], "labels": [1]},
]


def load(path, max_length=16384, soft_labels=False, split="train", **columns):
    table = open_token_table(open_splits(str(path))[split], Columns(**columns), FORMAT)
    return load_roll_outs(table, str(path), max_length, makers.VOCABULARY, soft_labels)


def contents(data):
    parts = [(data.example(i).ids.tolist(), data.index["start"][i], data.index["label"][i]) for i in data.selected]
    return sorted((ids[:start], ids[start:], label) for ids, start, label in parts)


def save(rows, folder, form):
    if form == "jsonl":
        return makers.write_jsonl(folder / "data.jsonl", rows)
    dataset = datasets.Dataset.from_list(rows)
    if form == "disk":
        dataset.save_to_disk(folder / "data", num_shards=2)
    else:
        for shard in range(2):
            dataset.shard(2, shard).to_parquet(folder / "data" / f"train-{shard}.parquet")
    return folder / "data"


@pytest.mark.parametrize("form", ["jsonl", "disk", "parquet"])
def test_the_tokens_layout_reads_alike_from_each_format(tmp_path, form, tokens_file):
    rows = makers.read_jsonl(tokens_file)
    data = load(save(rows, tmp_path, form))
    assert contents(data) == sorted(makers.triples(rows))
    assert data.fingerprint == load(tokens_file).fingerprint


@pytest.mark.parametrize("form", ["jsonl", "disk", "parquet"])
def test_flat_rows_with_one_prompt_are_one_problem_as_in_grouped_text(tmp_path, form):
    flat = [
        {"prompt": [{"role": "user", "content": prompt}], "completion": completion, "label": label}
        for prompt, completion, label in [("1+1?", "2", 1), ("2+2?", "4", 1), ("1+1?", "um", 2), ("1+1?", "3", 0)]
    ]
    data = load(save(flat, tmp_path, form))
    assert data.index["problem"].tolist() == [0, 0, 0, 1]
    assert data.fingerprint == load(makers.write_jsonl(tmp_path / "grouped.jsonl", GROUPED)).fingerprint
    assert makers.tokenizer().decode(data.example(3).ids) == "<s><user>2+2?<end>\n<assistant>4<end>"


def test_a_hub_name_goes_to_the_datasets_library(monkeypatch):
    hub = {"org/set": datasets.DatasetDict(train=datasets.Dataset.from_list(GROUPED))}
    monkeypatch.setattr(datasets, "load_dataset", hub.__getitem__)
    assert len(load("org/set")) == 4


def test_a_folders_files_fall_into_splits_that_can_be_picked(tmp_path):
    makers.write_jsonl(tmp_path / "part-1.jsonl", GROUPED)
    makers.write_jsonl(tmp_path / "test-1.jsonl", GROUPED[1:])
    assert (len(load(tmp_path)), len(load(f"{tmp_path}#test"))) == (4, 1)
    with pytest.raises(UserError, match="none called validation"):
        load(f"{tmp_path}#dev")


def test_text_is_tokenised_once_until_it_changes(tmp_path, monkeypatch):
    path = makers.write_jsonl(tmp_path / "data.jsonl", GROUPED)
    first = load(path).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(token_table, "_tokenize", None)
        assert load(path).fingerprint == first
    path.write_text(path.read_text().replace("um", "er"))
    assert load(path).fingerprint != first


def test_tokens_stay_on_the_disk(tmp_path):
    ids = pa.array([[np.full(25_000, 7 + i)] * 8 for i in range(50)])  # 80 MB
    datasets.Dataset(
        pa.table({"roll_in_ids": [[[6 + i]] * 8 for i in range(50)], "roll_outs_ids": ids, "labels": [[1] * 8] * 50})
    ).save_to_disk(tmp_path)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    data = load(tmp_path, max_length=30_000)
    assert len(data.example(123).ids) == 25_001
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < 8e6


@pytest.mark.parametrize("form", ["jsonl", "disk", "parquet"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"labels": [0, 0.9]}, "label 0.9"),
        ({"labels": [0, 3]}, "label 3"),
        ({"labels": [0, None]}, "label None"),
        ({"labels": [0]}, "lengths must match"),
        ({"roll_in_ids": [[6]]}, "lengths must match"),
        ({"roll_outs_ids": [[7], [264]]}, "264 is outside the vocabulary"),
        ({"roll_outs_ids": [[7], [-100]]}, "-100 is outside the vocabulary"),
        ({"roll_outs_ids": [[7], [2**32 + 7]]}, "outside the vocabulary"),
        ({"roll_outs_ids": [[7], None]}, "null|None"),
        ({"roll_outs_ids": [[7], [8, None]]}, "null|None"),
    ],
)
def test_a_bad_row_is_refused_by_its_file_and_number(tmp_path, form, fault, message):
    place = {"jsonl": "data.jsonl, row 4", "disk": "data, row 4", "parquet": "train-1.parquet, row 2"}[form]
    with pytest.raises(UserError, match=f"{place}: .*({message})"):
        load(save([GOOD, GOOD, GOOD, GOOD | fault], tmp_path, form))


def test_data_with_no_supervised_token_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 1: no supervised token"):
        load(save([GOOD | {"roll_outs_ids": [[], []]}], tmp_path, "jsonl"))
    with pytest.raises(UserError, match=r"row 1: no supervised token.*--max-length is 1"):
        load(save([GOOD], tmp_path, "jsonl"), max_length=1)


def test_what_does_not_fit_is_skipped_or_truncated_and_said_once(tmp_path, capsys):
    row = {"roll_in_ids": [[6] * 4, [6] * 5, [6], [6]], "roll_outs_ids": [[7], [7], [8] * 9, [9]], "labels": [1] * 4}
    assert contents(load(save([row], tmp_path, "jsonl"), max_length=4)) == [([6], [8, 8, 8], 1), ([6], [9], 1)]
    said = capsys.readouterr().out
    assert said.count("2 of 4 roll-outs skipped") == said.count("1 of 4 roll-outs truncated") == 1


def test_whole_problems_are_held_out(tokens_file):
    data = load(tokens_file)
    held, rest = data.split(5)
    assert (len(held.problems), len(rest.problems), len(held) + len(rest)) == (5, 15, len(data))
    assert not {data.example(i).ids[0] for i in held.selected} & {data.example(i).ids[0] for i in rest.selected}


def problems_by_row(data):
    return [problem for _, problem in sorted(set(zip(data.index["row"], data.index["problem"], strict=True)))]


@pytest.mark.parametrize("form", ["jsonl", "disk", "parquet"])
def test_collected_rows_are_one_problem_by_their_prompt_or_by_a_key(tmp_path, form):
    rows = [
        GOOD | {"roll_in_ids": [[6, 10 + i], [6]], "prompt": prompt, "meta": {"id": i % 2}}
        for i, prompt in enumerate(["a\nb", "c", "a \r\nb\n", "a b"])
    ]
    path = save(rows, tmp_path, form)
    assert problems_by_row(load(path)) == [0, 1, 0, 2]
    assert problems_by_row(load(path, problem_key="meta.id")) == [0, 1, 0, 1]
    with pytest.raises(UserError, match=r"row 1: no problem column \(uid"):
        load(path, problem_key="uid")


def test_a_reply_that_has_begun_is_no_other_problem(tmp_path):
    asked = [{"role": "user", "content": "q"}]
    prompts = [
        "q\n",
        asked,
        [*asked, {"role": "assistant", "content": "So"}],
        [{"role": "system", "content": "S"}, *asked],
    ]
    rows = [{"prompt": prompt, "completion": "a", "label": 1} for prompt in prompts]
    assert problems_by_row(load(save(rows, tmp_path, "jsonl"))) == [0, 0, 0, 1]
