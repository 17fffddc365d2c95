"""What a policy's own tokenizer tells the adapters that have it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from verifier.data.endings import ANSWERED, as_policy_renders, header_of, policy_endings
from verifier.data.transcript import Transcript
from verifier.inference.base import Scoring
from verifier.runtime.errors import UserError


def shares_tokenizer(scoring: Scoring, tokenizer: Any) -> bool:
    """Whether the value model knows every id that a policy with this tokenizer may write, and by the same meaning."""
    try:
        scoring.check_tokenizer(tokenizer)
    except UserError:
        return False
    known = scoring.tokenizer()
    return known is not None and tokenizer.get_vocab().keys() - known.get_vocab().keys() <= {tokenizer.pad_token}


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


@lru_cache(16)
def _reply_header(tokenizer: Any) -> str:
    opened, closed = (as_policy_renders(tokenizer, ANSWERED[:1], reply) for reply in (True, False))
    return header_of(opened.removeprefix(closed)) if opened.startswith(closed) else ""
