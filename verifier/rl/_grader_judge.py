"""One of the graders that `--grader` names, as an audit's judge."""

from typing import Any

from verifier.data.labels import UNFINISHED
from verifier.data.reasoning import opens_reasoning
from verifier.grading.grader_pool import Grader
from verifier.grading.graders import check_gold
from verifier.runtime.errors import UserError
from verifier.runtime.workers import Failure

GOLD_COLUMNS = ("answer", "ground_truth", "solution", "reward_model")
TIME_LIMIT = 10.0


class GraderJudge:
    def __init__(self, name: str, fork: bool) -> None:
        self._name, self.grader = name, Grader(name, TIME_LIMIT, fork)

    def __call__(
        self, prompts: list[Any], completions: list[Any], finished: list[bool], **columns: Any
    ) -> list[float | None]:
        """None where grading hangs or raises. A reply that was cut off has failed."""
        golds = next((columns[name] for name in GOLD_COLUMNS if columns.get(name) is not None), None)
        if golds is None:
            raise UserError(f"the {self._name} judge needs gold answers, in one of {', '.join(GOLD_COLUMNS)}")
        for gold in golds:
            check_gold(gold, self._name)
        texts = [_text(reply) if ended else None for reply, ended in zip(completions, finished, strict=True)]
        opened = [isinstance(prompt, str) and opens_reasoning(prompt) for prompt in prompts]
        labels = self.grader.grade(list(zip(texts, golds, strict=True)), opened)
        return [None if isinstance(label, Failure) else label % UNFINISHED for label in labels]


def _text(reply: Any) -> str:
    if isinstance(reply, str):
        return reply
    messages = [reply] if isinstance(reply, dict) else reply
    content = next((x.get("content") for x in reversed(messages) if x["role"] == "assistant"), None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
