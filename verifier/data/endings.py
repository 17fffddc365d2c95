"""Whether a reply has ended: by its last token, or by what its server said. This needs neither torch nor numpy."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from verifier.data.reasoning import CLOSES, OPENS

SLOT = "\x00{}\x00"
QUESTION = [{"role": "user", "content": "?"}]
ANSWERED = [*QUESTION, {"role": "assistant", "content": SLOT}]
"""A chat whose rendering shows what a template writes after a reply."""

FINISH_REASONS = {  # in the words of Chat Completions, Anthropic, Gemini and OpenAI's Responses
    **dict.fromkeys(["stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "tool_use"], True),
    **dict.fromkeys(["completed", "eos", "eos_token"], True),
    **dict.fromkeys(["length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"], False),
    **dict.fromkeys(["incomplete", "repetition", "model_length", "abort", "error", "pause_turn"], False),
    **dict.fromkeys(["content_filter", "refusal", "safety", "recitation"], False),
}
_STOPS = (  # Models stop at these too, where their vocabulary has them.
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|call|>", "<|return|>", "<|tool_response>", "<|observation|>", "<|user|>"),
)


class Endings:
    """A reply has ended if its last token is the template's end of turn, the EOS, or another well-known stop."""

    def __init__(self, tokenizer: Any, end_of_turn: str) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._pad: str = getattr(tokenizer, "pad_token", None) or ""
        added = self._backend.get_added_tokens_decoder().values()
        stops = [end_of_turn, getattr(tokenizer, "eos_token", None)]
        if not any(stops):  # A bare tokenizer.json does not say which of its special tokens end a turn.
            stops = [token.content for token in added if token.special]
        stops += [token.content for token in added if token.content in _STOPS]
        self._stops = tuple(filter(None, stops))
        self._any_stop = re.compile("|".join(map(re.escape, self._stops)) or "(?!)")
        stop, opener = f"(?:{self._any_stop.pattern})", rf"\s*(?:{added_tokens(tokenizer).pattern})"
        self._turn_ends = re.compile(f"{stop}(?=({opener}))")
        self._text_follows = re.compile(rf"{stop}(?!{opener}|\s*\Z)")

    def has_stopped(self, text: str) -> bool:
        return text.rstrip().endswith(self._stops)

    def ids_have_stopped(self, ids: Any) -> bool:
        """RL stacks strip special tokens from a reply's text, so only its ids show this."""
        return any(self._backend.id_to_token(int(token)) in self._stops for token in ids[-1:])

    def turns_in(self, stream: str, reply_header: str) -> list[tuple[str, bool]]:
        """A decoded stream in stretches, each with whether the policy wrote it.

        After a stop token, an added token opens another's turn, which lasts up to the header of the next reply.
        Plain text after a stop token is always the policy's, so that it can hide none.
        """
        stretches, start, header = [], 0, -1
        while reply_header and (stop := self._turn_ends.search(stream, start)):
            if header < stop.end():  # Searching again at every stop would take quadratic time.
                header = found if (found := stream.find(reply_header, stop.end())) >= 0 else len(stream)
            resume = min(header + len(reply_header), len(stream))
            resume = _end_of(self._text_follows, stream, stop.end(1), resume)  # The opener may be a stop.
            stretches += [(stream[start : stop.end()], True), (stream[stop.end() : resume], False)]
            start = resume
        return stretches + [(stream[start:], True)] * (start < len(stream) or not stretches)

    def up_to_last_reply(self, ids: Sequence[int], reply_header: str) -> Sequence[int]:
        """A roll-out's ids without the turns that follow the policy's last reply."""
        *before, (after, written) = self.turns_in(
            self._backend.decode(list(ids), skip_special_tokens=False), reply_header
        )
        if written:
            return ids
        stops = [i + 1 for i in range(len(ids)) if self.ids_have_stopped(ids[i : i + 1])]
        count = sum(len(self._any_stop.findall(text)) for text, _ in before)
        # A stop token that was only spelled out is in the text alone, and ends nothing.
        return ids[: stops[count - 1]] if len(stops) == count + len(self._any_stop.findall(after)) else ids

    def without_stop(self, text: str) -> tuple[str, bool]:
        """The reply's text alone, and whether it has ended."""
        stop = next((stop for stop in self._stops if text.rstrip().endswith(stop)), None)
        return (text.rstrip().removesuffix(stop), True) if stop else (text, False)

    def unpad_start(self, text: str) -> str:
        start = 0
        while self._pad and text.startswith(self._pad, start):
            start += len(self._pad)
        return text[start:]

    def unpad_end(self, text: str) -> str:
        """Where the pad token is a stop token too, the first may be the one that the policy wrote."""
        stop = len(text)
        while self._pad and text.endswith(self._pad, 0, stop):
            stop -= len(self._pad)
        if stop < len(text) and self._pad in self._stops and not self.has_stopped(text[:stop]):
            stop += len(self._pad)
        return text[:stop]


def _end_of(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    found = pattern.search(text, start, limit)
    return found.end() if found else limit


def added_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches any token that was added to the vocabulary, the longest first."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    tokens = sorted((token.content for token in backend.get_added_tokens_decoder().values()), key=len)
    return re.compile("|".join(re.escape(token) for token in reversed(tokens) if token.strip()) or "(?!)")


def end_of_turn_in(answered: str, tokenizer: Any) -> str:
    """The token that follows the reply in a rendering of `ANSWERED`, else the EOS."""
    token = added_tokens(tokenizer).match(answered.partition(SLOT)[2].lstrip())
    return token[0] if token else tokenizer.eos_token or ""


@lru_cache(16)
def policy_endings(tokenizer: Any) -> Endings:
    """By a policy's own tokenizer and chat template."""
    answered = as_policy_renders(tokenizer, ANSWERED)
    return Endings(tokenizer, end_of_turn_in(answered, tokenizer) if answered else "")


def as_policy_renders(tokenizer: Any, chat: list[dict[str, str]], reply: bool = False) -> str:
    """Nothing if the tokenizer has no template, or one that takes no such plain chat."""
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=reply)
    except Exception:  # A template may raise anything.
        return ""


def header_of(generation_prompt: str) -> str:
    """What stands before each reply: the generation prompt, less any reasoning that it opens."""
    return re.split(f"{OPENS}|{CLOSES}", generation_prompt)[0].lstrip()
