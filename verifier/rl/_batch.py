"""The roll-outs that an adapter hands to the `Reward`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from verifier.data.transcript import Transcript

_VALIDATION_SPLITS = ("val", "valid", "validation", "dev", "eval", "test")


@dataclass(frozen=True)
class RewardBatch:
    roll_outs: Sequence[Transcript]
    """As text or messages, for the judge and the audit's file."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """For the judge, such as `answer`."""
    scored: Sequence[Transcript] | None = None
    """What the verifier reads in their place, such as the policy's own ids."""
    as_written: Callable[[int], Transcript] | None = None
    """A row as text in the policy's own chat template, where the adapter has that. Our graders read it."""
    validation: Collection[int] = ()
    """The rows that the policy is not trained on."""
    step: int | None = None

    def columns_at(self, rows: Sequence[int]) -> dict[str, Any]:
        """A judge's arguments. Each column that has a cell for every roll-out is cut down to a list for these rows."""
        columns = {
            "prompts": [item.prompt for item in self.roll_outs],
            "completions": [item.completion for item in self.roll_outs],
            "finished": [item.finished for item in self.roll_outs],
            **self.columns,
        }
        for name, column in columns.items():
            if _has_cells(column) and len(column) == len(self.roll_outs):
                cells = list(column)
                columns[name] = [cells[row] for row in rows]
        return columns


def validation_rows(records: Sequence[Any]) -> set[int]:
    """Most stacks do not tell a reward that they are validating, so a roll-out's record says it by its `split`."""
    splits = [record.get("split") if isinstance(record, Mapping) else None for record in records]
    return {row for row, split in enumerate(splits) if str(split).lower() in _VALIDATION_SPLITS}


def _has_cells(column: Any) -> bool:
    is_array = getattr(column, "ndim", 0) > 0
    return is_array or (isinstance(column, Sequence) and not isinstance(column, str | bytes))
