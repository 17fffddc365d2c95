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
