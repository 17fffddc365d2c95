"""The roll-outs that an adapter hands to the `Reward`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verifier.data.references import reference_in
from verifier.data.transcript import Transcript, with_references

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
    records: Sequence[Mapping[str, Any]] = ()
    """Where each row's reference is found, if not in the columns."""
    reference_key: str | None = None

    def with_references(self, key: str | None) -> "RewardBatch":
        """`key` names the column that the verifier reads, if it reads one."""
        if not key:
            return self
        rows = range(len(self.roll_outs))
        cells = self.cells_at(rows)
        records = self.records or [{name: column[row] for name, column in cells.items()} for row in rows]
        references = [reference_in(record, key) for record in records]
        scored = with_references(self.scored or self.roll_outs, references)
        return replace(self, scored=scored, reference_key=key)

    def columns_at(self, rows: Sequence[int]) -> dict[str, Any]:
        """A judge's arguments."""
        items = [self.roll_outs[row] for row in rows]
        return {
            "prompts": [item.prompt for item in items],
            "completions": [item.completion for item in items],
            "finished": [item.finished for item in items],
            **self.columns,
            **self.cells_at(rows),
        }

    def cells_at(self, rows: Sequence[int]) -> dict[str, list[Any]]:
        """Each column that has a cell for every roll-out, cut down to a list for these rows."""
        columns = {name: list(column) for name, column in self.columns.items() if _has_cells(column)}
        return {name: [x[row] for row in rows] for name, x in columns.items() if len(x) == len(self.roll_outs)}


def validation_rows(records: Sequence[Any]) -> set[int]:
    """Most stacks do not tell a reward that they are validating, so a roll-out's record says it by its `split`."""
    splits = [record.get("split") if isinstance(record, Mapping) else None for record in records]
    return {row for row, split in enumerate(splits) if str(split).lower() in _VALIDATION_SPLITS}


def _has_cells(column: Any) -> bool:
    is_array = getattr(column, "ndim", 0) > 0
    return is_array or (isinstance(column, Sequence) and not isinstance(column, str | bytes))
