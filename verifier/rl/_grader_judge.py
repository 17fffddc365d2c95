"""One of the graders that `--grader` names, as an audit's judge."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from verifier.data.labels import success
from verifier.data.reasoning import REASONING_FIELDS, opens_reasoning
from verifier.data.rows.messages import as_content
from verifier.data.transcript import Transcript
from verifier.grading.grader_pool import shared_grader
from verifier.grading.graders import check_gold
from verifier.rl._audit import BatchJudge
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import UserError
from verifier.runtime.workers import Failure

if TYPE_CHECKING:
    from verifier.data.render.prompt_format import PromptFormat

GOLD_COLUMNS = ("answer", "ground_truth", "solution", "reward_model")


def grader_judge(name: str, fork: bool, prompt_format: "PromptFormat | None") -> BatchJudge:
    """`prompt_format` stands for the policy's, where a prompt comes as messages."""
    grader = shared_grader(name, fork)

    def verdicts(batch: RewardBatch, rows: list[int]) -> list[float | None]:
        """A reply that was cut off is wrong. One that the grader fails on, or runs out of time on, gets None."""
        calls, opened = [], []
        for row, gold in zip(rows, _golds(batch, rows, name), strict=True):
            item = batch.as_written(row) if batch.as_written else batch.roll_outs[row]
            reply = _last_reply(item.completion)
            calls.append((reply["content"] if item.finished else None, gold))
            opened.append(_opens(item, prompt_format) and not _is_parsed(reply))
        return [None if isinstance(label, Failure) else success(label) for label in grader.grade(calls, opened)]

    return BatchJudge(verdicts, check=lambda batch: _golds(batch, range(len(batch.roll_outs)), name), lowest=0)


def _golds(batch: RewardBatch, rows: Sequence[int], grader: str) -> list[Any]:
    """Each row's first that is present. A table has None or NaN where a row lacks a column."""
    columns = batch.cells_at(rows)
    if not (found := [columns[name] for name in GOLD_COLUMNS if name in columns]):
        raise UserError(f"the {grader} judge needs gold answers, in one of {', '.join(GOLD_COLUMNS)}")
    golds = [next(filter(_is_present, cells), None) for cells in zip(*found, strict=True)]
    for gold in golds:
        check_gold(gold, grader)
    return golds


def _opens(item: Transcript, prompt_format: "PromptFormat | None") -> bool:
    """Whether the prompt began the reasoning."""
    prompt = item.prompt
    if prompt_format and not isinstance(prompt, str):
        prompt = prompt_format.render(as_content(prompt), "", False, item.tools, item.template_kwargs)[0].content
    return isinstance(prompt, str) and opens_reasoning(prompt)


def _is_present(cell: Any) -> bool:
    return cell is not None and str(cell).strip().lower() not in ("", "nan")


def _is_parsed(reply: dict[str, Any]) -> bool:
    """Whether its reasoning has been moved to a field, so that the content is what follows it."""
    return any(reply.get(name) for name in REASONING_FIELDS)


def _last_reply(completion: Any) -> dict[str, Any]:
    content = as_content(completion)
    if isinstance(content, str):
        return {"content": content}
    return next((message for message in reversed(content) if message["role"] == "assistant"), {"content": ""})
