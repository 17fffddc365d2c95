"""RL stacks log rendered prompts less their special tokens. This reads the messages back out of one."""

import re
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import product
from typing import Any

from verifier.data.render.template import Template
from verifier.data.rows.messages import Messages
from verifier.runtime.errors import UserError

_SWITCHES: list[dict[str, Any]] = [{}, *({"enable_thinking": on, "thinking": on} for on in (False, True))]


def read_logged(template: Template, text: str) -> tuple[Messages, dict[str, Any]]:
    """The messages of a logged prompt of one turn, and the kwargs that it shows. Other text has neither."""
    for pattern, kwargs in _patterns(template):
        if match := pattern.fullmatch(text):
            found = match.groupdict().items()
            return [{"role": role, "content": said} for role, said in found if said or role == "user"], kwargs
    return [], {}


def strip_special(template: Template, text: str) -> str:
    return reduce(lambda text, token: text.replace(token, ""), template.special_tokens, text)


@lru_cache(64)
def _patterns(template: Template) -> list[tuple[re.Pattern[str], dict[str, Any]]]:
    patterns: dict[str, dict[str, Any]] = {}
    for switch, roles in product(_SWITCHES, (["system", "user"], ["user"])):
        switched = Template(template.tokenizer, template.source, kwargs=template.kwargs | switch)
        with suppress(UserError):  # Some templates have no system role.
            text = switched.apply([{"role": role, "content": f"\x00{role}\x00"} for role in roles], reply=True)
            pieces = strip_special(template, text).split("\x00")
            if pieces[1::2] == roles and pieces[-1].strip():  # Without a closing marker, any text would match.
                groups = (f"(?P<{piece}>.*?)" if i % 2 else re.escape(piece) for i, piece in enumerate(pieces))
                patterns.setdefault(f"(?=.*{re.escape(pieces[-1])}\\Z)" + "".join(groups), switch)
    return [(re.compile(pattern, re.DOTALL), switch) for pattern, switch in patterns.items()]
