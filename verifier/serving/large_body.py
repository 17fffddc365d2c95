"""Reading a large body for /v1/score, one roll-out at a time.

Parsed in one call, it would hold the interpreter's lock for seconds, and its ids would take 40 bytes each.
"""

import re
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import msgspec
import pydantic
from msgspec import Raw

from verifier.data.rows.messages import as_content
from verifier.runtime.errors import UserError, located
from verifier.serving.protocol import Completion, Item, ScoreRequest

_COLUMNS: dict[str, pydantic.TypeAdapter[Any]] = {
    "prompts": pydantic.TypeAdapter(Item),
    "completions": pydantic.TypeAdapter(Completion),
}
_IDS = re.compile(rb"\[\s*\d")


def read_score_request(body: bytearray, check_ids: Callable[[list[int]], None]) -> ScoreRequest:
    """Ids become arrays, once `check_ids` has accepted how many of them each roll-out has."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        columns = {name: msgspec.json.decode(fields[name], type=list[Raw]) for name in _COLUMNS if name in fields}
    except (msgspec.DecodeError, ValueError, RecursionError):
        return ScoreRequest.model_validate_json(body)  # It says what is wrong, in the words that a small body gets.
    request = ScoreRequest.model_validate_json(msgspec.json.encode(fields | {name: [] for name in columns}))
    check_ids([sum(map(_count_ids, parts)) for parts in zip_longest(*columns.values(), fillvalue=Raw())])
    return request.model_copy(
        update={name: [_read(name, i, raw) for i, raw in enumerate(column)] for name, column in columns.items()}
    )


def _count_ids(raw: Raw) -> int:
    return bytes(raw).count(b",") + 1 if _IDS.match(memoryview(raw)) else 0


def _read(column: str, index: int, raw: Raw) -> Any:
    with located(f"{column}.{index}"):
        try:
            item = _COLUMNS[column].validate_json(bytes(raw), strict=True)
        except pydantic.ValidationError as error:
            raise UserError(error.errors(include_input=False)[0]["msg"]) from None
        return as_content(item) if _IDS.match(memoryview(raw)) else item
