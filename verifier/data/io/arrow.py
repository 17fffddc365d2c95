"""Arrow's types and Python's values: JSON columns, the padding of structs, and one type for many batches."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from verifier.data.limits import MAX_CELL
from verifier.runtime.errors import UserError

JSON = pa.json_()


class Struct(dict[str, Any]):
    """An object from Arrow, which has a null for each field that only other rows have."""


def without_padding(value: Any) -> Any:
    """Also as pandas hands it over, with arrays for lists."""
    if type(value) in (dict, Struct):
        padded = isinstance(value, Struct)
        return {key: without_padding(item) for key, item in value.items() if item is not None or not padded}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(without_padding, value)) if isinstance(value, list) else value


def arrow_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        texts = (x for x in batch.columns if batch.nbytes > MAX_CELL and x.type in (pa.string(), pa.large_string()))
        if any((pc.max(pc.binary_length(column)).as_py() or 0) > MAX_CELL for column in texts):
            raise UserError(f"a string in this row or one of the next is over the limit of {MAX_CELL:,} bytes")
        nested = [field for field in batch.schema if holds(field.type, pa.JsonType, pa.StructType)]
        for row in batch.to_pylist():
            yield row | {field.name: _decode(row[field.name], field.type) for field in nested}


def holds(kind: pa.DataType, *wanted: type) -> bool:
    return isinstance(kind, wanted) or any(holds(kind.field(i).type, *wanted) for i in range(kind.num_fields))


def unite(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    """A type that holds both. Where Arrow has none, JSON does."""
    try:
        return pa.unify_schemas([pa.schema([("", a)]), pa.schema([("", b)])], promote_options="permissive")[0].type
    except pa.ArrowException:
        return JSON


def _decode(value: Any, kind: pa.DataType) -> Any:
    if value is None or pa.types.is_map(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return Struct({field.name: _decode(value[field.name], field.type) for field in kind})
    return [_decode(item, kind.value_type) for item in value] if kind.num_fields == 1 else value
