"""A reference: what the verifier reads and the policy never saw. `Client` imports this, so it needs no numpy."""

import json
import re
from collections.abc import Mapping
from typing import Any

from verifier.data.limits import check_nesting, check_text


def as_reference(cell: Any) -> str | None:
    """Its text, whatever format stored it: 18, 18.0 and "18" are one reference. None for an empty cell."""
    check_nesting([cell])
    cell = _plain(cell)
    if isinstance(cell, dict) and cell.keys() - {"style", "split"} == {"ground_truth"}:  # as RL stacks wrap a gold
        cell = cell["ground_truth"]
    if cell is None or cell != cell or cell in ([], {}):
        return None
    text = check_text(cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)).strip()
    return re.sub(r"^(-?\d+)\.0$", r"\1", text) or None  # as a CSV has a column of floats


def reference_in(record: Any, key: str) -> Any:
    """The cell of one roll-out's record, or None. Dots reach into objects, as in a file's columns."""
    if not isinstance(record, Mapping):
        return None
    outer, _, inner = key.partition(".")
    return record[key] if key in record else reference_in(record.get(outer), inner)


def _plain(cell: Any) -> Any:
    """Parquet reorders an object's keys, adds those of other rows as nulls, and turns integers into floats."""
    if hasattr(cell, "tolist"):  # an array or a tensor
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {str(key): _plain(cell[key]) for key in sorted(cell, key=str) if cell[key] is not None}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else cell
    return cell if isinstance(cell, int | None) else str(cell)
