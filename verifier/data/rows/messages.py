"""The three forms of a prompt or a completion: text, messages and token ids."""

import json
import reprlib
from typing import Any

import numpy as np

from verifier.data.io.arrow import without_padding
from verifier.data.limits import check_text
from verifier.data.rows.chats import as_messages
from verifier.runtime.errors import UserError

Messages = list[dict[str, Any]]
Content = str | Messages | np.ndarray


def as_content(value: Any) -> Content:
    """`value` checked, as a string, a list of `Message`s, or an array of ids."""
    if isinstance(value, str):
        return check_text(value)
    if isinstance(value, np.ndarray) and value.dtype == np.int32 and value.ndim == 1 and value.min(initial=0) >= 0:
        return value
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, dict) or (isinstance(value, list | tuple) and value and isinstance(value[0], dict)):
        return as_messages(without_padding(value))
    if isinstance(value, list | tuple) and (
        set(map(type, value)) <= {int} or all(isinstance(x, np.integer) for x in value)
    ):
        if value and not 0 <= min(value) <= max(value) < 2**31:
            raise UserError(f"token id {min(value) if min(value) < 0 else max(value)} is outside the vocabulary")
        return np.array(value, np.int32)
    raise UserError(f"expected text, messages or token ids, and found {reprlib.repr(value)}")


def as_template_kwargs(value: Any) -> dict[str, Any]:
    """A chat template's variables, from a mapping or its JSON text."""
    try:
        kwargs = {} if value is None else json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise UserError(f"chat_template_kwargs must be a JSON object, and this is {reprlib.repr(value)}")
    return dict(sorted(kwargs.items()))


def is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and any(isinstance(item, kinds) for item in value[:1])


def is_replies(value: Any) -> bool:
    """Assistant messages alone, which may be several replies to one prompt."""
    return is_list_of(value, dict) and all(isinstance(x, dict) and x.get("role") == "assistant" for x in value)


def as_mask(cell: Any, length: int) -> np.ndarray:
    mask = np.asarray(cell) if isinstance(cell, np.ndarray) or not is_list_of(cell, list) else np.empty(())
    if mask.shape != (length,) or mask.dtype.kind not in "biuf" or not ((mask == 0) | (mask == 1)).all():
        raise UserError(f"a roll-out has {length} tokens, and its roll_outs_mask must have a 0 or a 1 for each")
    return mask.astype(bool)


def check_parallel(key: str, values: Any, count: int) -> None:
    if len(values) != count:
        raise UserError(f"the row has {count} roll-outs, but {len(values)} in column {key!r}: the lengths must match")
