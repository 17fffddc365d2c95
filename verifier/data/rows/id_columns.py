"""Token ids that are in Arrow already. They are used where they are, and never become Python's lists."""

import numpy as np
import pyarrow as pa

from verifier.data.columns import Columns
from verifier.data.io.arrow import arrow_rows, holds
from verifier.data.io.readers import NestedRow
from verifier.data.io.sources import Source
from verifier.data.labels import LabelScale
from verifier.data.rows.layouts import COLLECTED
from verifier.data.rows.problems import Problems, problem_of_place
from verifier.data.transcript import Transcript
from verifier.runtime.errors import UserError, located

_ROLES = {"prompt": "roll_ins", "completion": "roll_outs", "mask": "masks", "label": "labels"}


def id_columns(source: Source, columns: Columns) -> dict[str, pa.ChunkedArray]:
    """A token table's columns, if the source has them in one schema."""
    schemas = source.schemas
    if not schemas or any(schema != schemas[0] for schema in schemas) or columns.steps or columns.reference_key:
        return {}
    names = {role: name for role in _ROLES if (name := columns.find(role, schemas[0].names))}
    types = {role: schemas[0].field(name).type for role, name in names.items()}
    if not types.keys() >= {"prompt", "completion", "label"} or holds(types.pop("label"), pa.JsonType):
        return {}
    if not all(map(_holds_id_lists, types.values())):
        return {}
    table = source.table()
    collected = {"format": table["prompt_format"]} if {*table.column_names} >= COLLECTED else {}
    return {_ROLES[role]: table[name] for role, name in names.items()} | collected


def problems_of_ids(source: Source, columns: Columns, rules: int) -> np.ndarray:
    """[rows, 2]: each row's problem and prompt. The labels' scale is checked on the way."""
    table, problems, scale = source.table(), Problems(columns, rules), LabelScale()
    ids = [name for role in ("prompt", "completion", "mask") if (name := columns.find(role, table.column_names))]
    rows = arrow_rows(table.drop_columns(ids).to_batches(max_chunksize=256))
    found = np.empty((len(table), 2), np.uint64)
    for number, (cells, roll_ins) in enumerate(zip(rows, table[ids[0]], strict=True)):
        row = NestedRow(cells | {name: [[]] for name in ids})
        arrays = (cell.values for cell in roll_ins.values or () if cell.is_valid)
        items = [Transcript(array.to_numpy(), None) for array in arrays if not array.null_count]
        try:
            layout = columns.layout(row)
            identities = problems.identify(row, layout, items, items)
        except UserError:
            with located(source.place(number)):
                raise
        found[number] = [identity or problem_of_place(f"{source.name} {number}") for identity in identities]
        if not row.keys() >= COLLECTED:
            scale.check(row[layout["label"]], f"row {number + 1} of {source.name}")
    return found


def _holds_id_lists(kind: pa.DataType) -> bool:
    inner = getattr(getattr(kind, "value_type", None), "value_type", None)
    return inner is not None and pa.types.is_integer(inner)
