"""The picked roll-outs as rows that TRL's trainers read as they are."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from verifier.data.columns import CONTENT_ROLES, SCORE_COLUMNS
from verifier.data.io.outputs import OutputFile
from verifier.data.io.readers import Row
from verifier.data.io.sources import Source
from verifier.data.io.writers import as_text, write_rows
from verifier.data.labels import as_written
from verifier.data.rows.layouts import COLLECTED, Group
from verifier.data.rows.messages import as_content
from verifier.data.rows.prompts import RENDERED
from verifier.evaluation.labelled_rows import find_column
from verifier.evaluation.picks import Decode, Picks, read_candidates
from verifier.evaluation.scored_file import ScoredRollOut
from verifier.evaluation.select_config import SelectConfig
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.runtime.files import naming

_READ_ROLES = (*CONTENT_ROLES, "label", "finished", "mask", "system", "history", "input", "tools")
_NOT_THE_PROBLEMS = {*SCORE_COLUMNS, *COLLECTED, "messages", "conversations", "completions", "completion", "labels"}
"""They describe all of a row's roll-outs, or TRL would read them in place of the pick."""
_OF_ONE_ROLL_OUT = ("completion", "value", "label", "finished", "input_ids", "completion_mask")


def write_picks(picks: Picks, source: Source, config: SelectConfig, decode: Decode | None, output: OutputFile) -> None:
    """A problem's rows may be scattered, so the picks wait in a scratch file for their turn."""
    wanted, counts = np.unique(picks.places), Counter[str]()
    offsets = np.zeros(len(wanted), np.int64)
    has_cut_offs = not picks.finished[picks.places[:, 0]].all()
    with naming(output.path), tempfile.TemporaryFile(dir=output.path.parent) as scratch:
        done = 0
        for place, (group, item) in enumerate(read_candidates(source, config)):
            if done < len(wanted) and wanted[done] == place:
                row = _row(group, item, _texts(group, item, config.as_messages or picks.has_messages, decode))
                row |= {"finished": item.finished} if has_cut_offs else {}
                offsets[done], done = scratch.tell(), done + 1
                scratch.write(json.dumps(row, default=as_text).encode() + b"\n")
        if source.stamp != picks.stamp:
            raise UserError(f"{source.name} changed while it was being read: run again")

        def read(offset: int) -> Row:
            scratch.seek(offset)
            return json.loads(scratch.readline())

        def rows() -> Iterator[Row]:
            counts.clear()
            for places in offsets[np.searchsorted(wanted, picks.places)]:
                chosen, *rejected = map(read, places)
                row = _pair(chosen, rejected[0], bool(decode)) if rejected else chosen
                counts["rows" if row else "unpaired"] += 1
                if row:
                    counts["ids"] += "input_ids" in chosen and bool(rejected)
                    counts["plain"] += isinstance(row["prompt"], str) and not (decode or RENDERED.match(row["prompt"]))
                    yield row
            if not counts["rows"]:
                raise UserError("no pick is left to write: lower --min-value, or give problems with several roll-outs")

        write_rows(output, rows)
    _report(picks, counts, output)


def _row(group: Group, item: ScoredRollOut, texts: Row) -> Row:
    row = texts | {"value": item.value}
    if item.label is not None and not np.isnan(item.label):
        row["label"] = as_written(item.label)
    if item.transcript.tools:
        row["tools"] = json.dumps(item.transcript.tools)  # Their shapes differ.
    read = {group.layout[role] for role in _READ_ROLES if role in group.layout}
    taken = {*_NOT_THE_PROBLEMS, *row}
    return row | {k: cell for k, cell in group.row.items() if k not in read and k.strip().lower() not in taken}


def _texts(group: Group, item: ScoredRollOut, as_messages: bool, decode: Decode | None) -> Row:
    prompt, completion = item.transcript.prompt, item.transcript.completion
    is_collected = group.collected_in and find_column("completions", group.row)
    if is_collected and not isinstance(asked := as_content(group.row["prompt"]), np.ndarray):
        prompt, completion, as_messages = _as_asked(asked, json.loads(str(group.collected_in))), item.text, True
    elif isinstance(completion, np.ndarray) or isinstance(prompt, np.ndarray):
        convert = decode or list
        prompt, completion = (convert(x.tolist()) if isinstance(x, np.ndarray) else x for x in (prompt, completion))
        if decode:
            return {"prompt": prompt, "completion": completion}
        if isinstance(prompt, str) or isinstance(completion, str):
            raise UserError(f"{item.place}: text beside token ids needs --tokenizer-path")
        mask = [1] * len(completion) if item.transcript.mask is None else item.transcript.mask.astype(int).tolist()
        tokenised = {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + mask}
        return {"prompt": prompt, "completion": completion, **tokenised}
    if isinstance(completion, str) and isinstance(prompt, str) and (not as_messages or RENDERED.match(prompt)):
        return {"prompt": prompt, "completion": completion}
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(completion, str):
        begun = prompt[-1] if prompt[-1]["role"] == "assistant" else None
        reply = begun or {"role": "assistant", "content": ""}
        prompt, completion = prompt[:-1] if begun else prompt, [reply | {"content": reply["content"] + completion}]
    return {"prompt": prompt, "completion": completion}


def _as_asked(prompt: Any, record: dict[str, Any]) -> Any:
    """With the system prompt and the suffix that `verifier collect` gave it."""
    if isinstance(prompt, str) and RENDERED.match(prompt):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    for last in [i for i, message in enumerate(messages) if message["role"] == "user"][-1:]:
        suffix = record.get("prompt_suffix") or ""
        messages[last] = messages[last] | {"content": messages[last]["content"].removesuffix(suffix) + suffix}
    if record.get("system_prompt") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record["system_prompt"]})
    return messages


def _pair(chosen: Row, rejected: Row, decoded: bool) -> Row | None:
    """Where the two prompts part, as two trials of a dialogue may, the rest of each goes before its completion."""
    prompts = chosen["prompt"], rejected["prompt"]
    if type(prompts[0]) is not type(prompts[1]):
        return None
    if isinstance(prompts[0], str) and not decoded and prompts[0].strip() != prompts[1].strip():
        return None  # The rest of a question is no part of its reply, as the rest of a roll-in is.
    shared = len(list(takewhile(lambda parts: parts[0] == parts[1], zip(*prompts, strict=False))))
    first, second = (row["prompt"][shared:] + row["completion"] for row in (chosen, rejected))
    if not shared or first == second:
        return None
    pair = {"prompt": prompts[0][:shared], "chosen": first, "rejected": second}
    pair["value"] = [chosen["value"], rejected["value"]]
    return pair | {name: cell for name, cell in chosen.items() if name not in pair and name not in _OF_ONE_ROLL_OUT}


def _report(picks: Picks, counts: Counter[str], output: OutputFile) -> None:
    chosen, kind = picks.places[:, 0], "pairs" if picks.places.shape[1] > 1 else "picks"
    problems = f"{len(np.unique(picks.problems[chosen])):,} of {picks.problems.max() + 1:,} problems"
    log.info(f"Wrote {output.path}: {counts['rows']:,} {kind}, from {problems} and {len(picks.values):,} roll-outs")
    if accuracies := picks.accuracies():
        log.info(
            "The picks are right {:.1%} of the time, and random picks from their problems {:.1%}.".format(*accuracies)
        )
    for count, note in (
        (int(np.isnan(picks.values).sum()), "roll-outs have no value, and are left out"),
        (int((~picks.finished[chosen]).sum()), "picks were cut off, as too few roll-outs finished: see `finished`"),
        (counts["unpaired"], "pairs are left out, as their roll-outs are identical or share no prompt"),
        (counts["ids"], "pairs are token ids. DPOTrainer needs text: pass --tokenizer-path"),
        (counts["plain"], "rows stay plain text, to which TRL applies no chat template. For one, pass --as-messages"),
    ):
        if count:
            log.warning(f"{count:,} {note}")
