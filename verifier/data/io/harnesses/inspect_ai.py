"""Inspect's logs: one JSON object with all the samples, or a zip archive with a file for each."""

import copy
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from verifier.data.endings import FINISH_REASONS
from verifier.data.limits import MAX_ROW
from verifier.runtime.errors import UserError

_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0}  # correct, partial, incorrect and no answer
_ZSTANDARD = 93


def matches(found: dict[str, Any]) -> bool:
    return isinstance(found.get("eval"), dict) and "task" in found["eval"] and isinstance(found.get("samples"), list)


def trials(log: dict[str, Any], path: Path) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """A sample that failed has no score, and so a null label. With several scorers, the user names one."""
    for sample in log["samples"]:
        if not isinstance(sample, dict):
            raise UserError("a sample of an Inspect log must be an object")
        scores = {name: _graded(score.get("value")) for name, score in (sample.get("scores") or {}).items()}
        row = {name: sample.get(name) for name in ("id", "epoch", "target")} | scores
        row["trial_of"] = f"{log['eval']['task']} {sample.get('id')}"
        if len(scores) <= 1:
            row["label"] = next(iter(scores.values()), None)
        choices = (sample.get("output") or {}).get("choices") or [{}]
        row["finished"] = FINISH_REASONS.get(choices[0].get("stop_reason", ""), True)
        if offered := next((x["tools"] for x in sample.get("events") or () if x.get("tools")), ()):
            schemas = ({key: tool.get(key) for key in ("name", "description", "parameters")} for tool in offered)
            row["tools"] = [{"type": "function", "function": schema} for schema in schemas]
        chat = _with_attachments(sample.get("messages") or [], sample.get("attachments") or {})
        has_acted = any(message.get("role") == "assistant" for message in chat)
        yield f"{path}, sample {sample.get('id')}", row, _shots_unweighted(chat) if has_acted else None


def logs_in_archive(path: Path) -> Iterator[dict[str, Any]]:
    """A log for each sample, so that only one is in memory."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if not (header := next((x for x in ("header.json", "_journal/start.json") if x in names), None)):
            raise UserError("this is not an Inspect log")
        log = _member(archive, header)
        for name in dict.fromkeys(name for name in names if name.startswith("samples/") and name.endswith(".json")):
            yield log | {"samples": [_member(archive, name)]}


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    entry: Any = copy.copy(archive.getinfo(name))
    if (size := entry.file_size) > MAX_ROW:
        raise UserError(f"{name} is over the limit of {MAX_ROW:,} bytes")
    if entry.compress_type != _ZSTANDARD:
        return json.loads(archive.read(entry))
    # zipfile reads Zstandard only from Python 3.14, so it hands over the compressed bytes.
    entry.compress_type, entry.file_size, entry.CRC = zipfile.ZIP_STORED, entry.compress_size, None
    return json.loads(pa.input_stream(pa.py_buffer(archive.read(entry)), "zstd").read(size))


def _graded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _graded(part) for name, part in value.items()}
    return _GRADES.get(value, value) if isinstance(value, str) else value


def _shots_unweighted(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A reply that the data set gave as an example is not the policy's."""
    return [x | {"weight": 0} if (x.get("role"), x.get("source")) == ("assistant", "input") else x for x in chat]


def _with_attachments(value: Any, attachments: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_attachments(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_attachments(item, attachments) for item in value]
    is_link = isinstance(value, str) and value.startswith("attachment://")
    return attachments.get(value.removeprefix("attachment://"), value) if is_link else value
