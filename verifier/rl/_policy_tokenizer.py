"""What a policy's own tokenizer tells the adapters that have it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from verifier.data.endings import ANSWERED, QUESTION, SLOT, as_policy_renders, header_of, policy_endings
from verifier.data.transcript import Transcript
from verifier.inference.base import Scoring
from verifier.runtime.errors import UserError


def readable_ids(scoring: Scoring, tokenizer: Any) -> Literal["none", "reply", "all"]:
    """Which of a policy's ids the value model can read. It must know each that may be written, by the same meaning."""
    try:
        scoring.check_tokenizer(tokenizer)
    except UserError:
        return "none"
    known = scoring.tokenizer()
    if known is None or tokenizer.get_vocab().keys() - known.get_vocab().keys() - {tokenizer.pad_token}:
        return "none"
    return "reply" if scoring.adds_to_prompts() else "all"


def render_prompt(tokenizer: Any, item: Transcript, template: str | None = None, *, tokenize: bool) -> Any:
    """The prompt's messages as the policy saw them, as ids or as text."""
    return tokenizer.apply_chat_template(
        item.prompt,
        tools=item.tools,
        chat_template=template,
        add_generation_prompt=True,
        tokenize=tokenize,
        return_dict=False,
        **item.template_kwargs or {},
    )


def as_written(tokenizer: Any, item: Transcript, ids: Sequence[int] | None, template: str | None = None) -> Transcript:
    """With the prompt rendered, and a lone reply decoded again, as a stack's text may lack the reasoning's tags."""
    if not isinstance(item.prompt, str) and (template or tokenizer.chat_template):
        item = item._replace(prompt=render_prompt(tokenizer, item, template, tokenize=False))
    if ids and (isinstance(item.completion, str) or len(item.completion) == 1):
        reply, _ = policy_endings(tokenizer).without_stop(tokenizer.decode(ids))
        item = item._replace(completion=reply)
    return item


def up_to_last_reply(tokenizer: Any, ids: Sequence[int]) -> Sequence[int]:
    """A stack that stops a roll-out at a tool's answer hands over its ids too, and no value is read there."""
    return policy_endings(tokenizer).up_to_last_reply(ids, _reply_header(tokenizer))


def as_turns(tokenizer: Any, ids: Sequence[int]) -> list[dict[str, str]] | None:
    """The messages of a roll-out that ends in a reply, if other turns come between its replies."""
    endings = policy_endings(tokenizer)
    if not any(endings.ids_have_stopped([token]) for token in ids[:-1]):
        return None  # Any turns in its text are only spelled out.
    stretches, messages = endings.turns_in(tokenizer.decode(ids), _reply_header(tokenizer)), []
    if len(stretches) == 1 or not stretches[-1][1]:
        return None
    for text, written in stretches:
        reply = {"role": "assistant", "content": endings.without_stop(text)[0]}
        messages += [reply] if written else _other_turns(tokenizer, text)
    return messages


def _other_turns(tokenizer: Any, text: str) -> list[dict[str, str]]:
    """What stands between two replies. If the template would not have written it, it is one tool's answer."""
    for role in ("tool", "user"):
        if len(frame := _frame(tokenizer, role)) == 3 and text.startswith(frame[0]) and text.endswith(frame[2]):
            contents = text.removeprefix(frame[0]).removesuffix(frame[2]).split(frame[1])
            return [{"role": role, "content": content} for content in contents]
    return [{"role": "tool", "content": text}]


@lru_cache(32)
def _frame(tokenizer: Any, role: str) -> list[str]:
    """What the template writes before, between and after two messages of this role that follow a reply."""
    chat = as_policy_renders(tokenizer, [*ANSWERED, *[{"role": role, "content": SLOT}] * 2], reply=True)
    stretches = policy_endings(tokenizer).turns_in(chat.partition(SLOT)[2], _reply_header(tokenizer))
    return stretches[1][0].split(SLOT) if len(stretches) > 1 else []


@lru_cache(16)
def _reply_header(tokenizer: Any) -> str:
    opened, closed = (as_policy_renders(tokenizer, QUESTION, reply) for reply in (True, False))
    return header_of(opened.removeprefix(closed)) if opened.startswith(closed) else ""
