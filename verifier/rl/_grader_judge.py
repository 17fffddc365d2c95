"""One of the graders that `--grader` names, as an audit's judge."""

from typing import TYPE_CHECKING, Any

from verifier.data.labels import success
from verifier.data.reasoning import REASONING_FIELDS, opens_reasoning
from verifier.data.rows.messages import as_content
from verifier.data.transcript import Transcript
from verifier.grading.grader_pool import shared_grader
from verifier.grading.graders import check_gold
from verifier.rl._batch import RewardBatch
from verifier.runtime.errors import UserError
from verifier.runtime.workers import Failure

if TYPE_CHECKING:
    from verifier.data.render.prompt_format import PromptFormat

GOLD_COLUMNS = ("answer", "ground_truth", "solution", "reward_model")


class GraderJudge:
    lowest = 0.0

    def __init__(self, name: str, fork: bool, prompt_format: "PromptFormat | None") -> None:
        """`prompt_format` stands for the policy's, where a prompt comes as messages."""
        self._name, self._prompt_format = name, prompt_format
        self._grader = shared_grader(name, fork)

    def __call__(self, batch: RewardBatch, rows: list[int]) -> list[float | None]:
        """A reply that was cut off is wrong. One that the grader fails on, or runs out of time on, gets None."""
        golds = self._golds(batch.columns_at(rows))
        items = [batch.as_written(row) if batch.as_written else batch.roll_outs[row] for row in rows]
        replies = [_last_reply(item.completion) for item in items]
        texts = [reply["content"] if item.finished else None for item, reply in zip(items, replies, strict=True)]
        opened = [self._opens(item) and not _is_parsed(reply) for item, reply in zip(items, replies, strict=True)]
        labels = self._grader.grade(list(zip(texts, golds, strict=True)), opened)
        return [None if isinstance(label, Failure) else success(label) for label in labels]

    def check(self, batch: RewardBatch) -> None:
        self._golds(batch.columns_at(list(range(len(batch.roll_outs)))))

    def _golds(self, columns: dict[str, Any]) -> list[Any]:
        """Each row's first that is present. A table has None or NaN where a row lacks a column."""
        found = [columns[name] for name in GOLD_COLUMNS if columns.get(name) is not None]
        if not found:
            raise UserError(f"the {self._name} judge needs gold answers, in one of {', '.join(GOLD_COLUMNS)}")
        golds = [next(filter(_is_present, cells), None) for cells in zip(*found, strict=True)]
        for gold in golds:
            check_gold(gold, self._name)
        return golds

    def _opens(self, item: Transcript) -> bool:
        """Whether the prompt began the reasoning."""
        if isinstance(item.prompt, str):
            return opens_reasoning(item.prompt)
        if not self._prompt_format:
            return False
        roll_in = self._prompt_format.render(as_content(item.prompt), "", False, item.tools, item.template_kwargs)[0]
        return isinstance(roll_in.content, str) and opens_reasoning(roll_in.content)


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
