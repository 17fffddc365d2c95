"""How runs of format 1 read their data. A run that began so goes on so, to keep its split and its curve."""

import json

import numpy as np
import xxhash

from verifier.data.layouts import Group
from verifier.data.prompt_format import PromptFormat


def problem_in_format_1(group: Group) -> int | None:
    if not group.shared_prompt or not group.prompts:
        return None
    prompt = group.prompts[0]
    if isinstance(prompt, np.ndarray):
        return xxhash.xxh3_64_intdigest(prompt.tobytes())
    turns = [("user", prompt)] if isinstance(prompt, str) else [(m["role"], m["content"]) for m in prompt]
    return xxhash.xxh3_64_intdigest(json.dumps(turns).encode())


class Format1(PromptFormat):
    check_size = staticmethod(lambda *_: None)
