"""The one place where text and messages become token ids, and the record of how, which checkpoints carry."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import xxhash
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from verifier.data.limits import check_size
from verifier.data.messages import Content, Messages
from verifier.data.probes import PROBES
from verifier.runtime.errors import UserError

RECORD_FILE = "prompt_format.json"

_TODAY = datetime(2025, 1, 1)  # Templates that print the date would give other ids each day.
_DATE = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_SLOT = "\x00{}\x00"


class Piece(NamedTuple):
    """A stretch of a chat that is tokenised by itself, as it was when the policy ran."""

    content: str | np.ndarray
    written: bool = True
    """By the policy, and not by a tool, the user or the template."""
    skipped: int = 0
    """Characters at the start of a text completion that are left out, as the template has written them."""


class PromptFormat:
    """A tokenizer with a chat template, a system prompt and the token that ends a finished completion."""

    check_size = staticmethod(check_size)

    def __init__(self, tokenizer: Any, record: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.template: str | None = record.get("template", tokenizer.chat_template and tokenizer.get_chat_template())
        self.system_prompt: str | None = record.get("system_prompt")
        self.end_of_turn: str = record["end_of_turn"] if "end_of_turn" in record else self._find_end_of_turn()

    @classmethod
    def load(
        cls, model: Path, tokenizer_folder: Path | None = None, system_prompt: str | None = None
    ) -> "PromptFormat | None":
        """The format that `model` records, else its tokenizer's own. None if there is no tokenizer."""
        tokenizer = _load_tokenizer(tokenizer_folder or model)
        if tokenizer is None:
            if tokenizer_folder:
                raise UserError(f"{tokenizer_folder} holds no tokenizer")
            return None
        record = json.loads((model / RECORD_FILE).read_text()) if (model / RECORD_FILE).exists() else {}
        loaded = cls(tokenizer, record if system_prompt is None else record | {"system_prompt": system_prompt})
        if difference := loaded.difference_from(record):
            raise UserError(
                f"the tokenizer in {tokenizer_folder or model} is not the one this model was trained with: {difference}"
            )
        return loaded

    def as_collected(self, record_json: str) -> "PromptFormat":
        """The format in which `verifier collect` made some ids. Their tokenizer must be this one."""
        try:
            record = json.loads(record_json)
            difference, collected = self.difference_from(record), PromptFormat(self.tokenizer, record)
        except (ValueError, AttributeError, TypeError) as error:
            raise UserError("column 'prompt_format' is not as verifier collect wrote it") from error
        if difference:
            raise UserError(f"the model's tokenizer is not the one that the data was collected with: {difference}")
        return collected

    def difference_from(self, record: dict[str, Any]) -> str | None:
        """How this tokenizer differs from the one that `record` was made with, if it does."""
        for text, ids in record.get("probes", {}).items():
            if (found := self.tokenize([text])[0].tolist()) != ids:
                return f"it turns {text!r} into {found}, and that one gave {ids}"
        if record.get("vocabulary", self.vocabulary_fingerprint) != self.vocabulary_fingerprint:
            return "its vocabulary is another"
        return None

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        (folder / RECORD_FILE).write_text(json.dumps(self.record, indent=2) + "\n")

    @cached_property
    def record(self) -> dict[str, Any]:
        # The last probe holds a spread of the vocabulary, so that a small one is told apart too.
        size = self._backend.get_vocab_size()
        texts = [*PROBES, self.decode(list(range(0, size, 1 + size // 32)))]
        return {
            "template": self.template,
            "system_prompt": self.system_prompt,
            "end_of_turn": self.end_of_turn,
            "vocabulary": self.vocabulary_fingerprint,
            "probes": {text: ids.tolist() for text, ids in zip(texts, self.tokenize(texts), strict=True)},
        }

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest((json.dumps(self.record) + self._backend.to_str()).encode())

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(sorted(self._backend.get_vocab().items())).encode())

    @cached_property
    def end_of_turn_id(self) -> int | None:
        return self._backend.token_to_id(self.end_of_turn)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def render(
        self,
        prompt: Content,
        completion: Content,
        finished: bool = True,
        tools: Any = None,
        template_kwargs: Any = None,
    ) -> list[Piece]:
        """The roll-in, and then the roll-out's pieces, as the model reads them. Ids pass through untouched."""
        roll_in, roll_out = self._render(prompt, completion, finished)
        return [Piece(roll_in, written=False), Piece(roll_out)]

    def offsets(self, text: str) -> np.ndarray:
        """[tokens, 2]: the characters of `text` that each of its tokens holds."""
        return np.array(self._backend.encode(text, add_special_tokens=False).offsets, np.int64).reshape(-1, 2)

    def _render(self, prompt: Content, completion: Content, finished: bool) -> tuple[str | np.ndarray, ...]:
        self.check_size(prompt, completion)
        roll_in = prompt if isinstance(prompt, np.ndarray) else self._render_prompt(prompt)
        if isinstance(completion, np.ndarray):
            return roll_in, completion
        text = completion if isinstance(completion, str) else self._render_reply(completion)
        opening = roll_in if isinstance(roll_in, str) else self.decode(roll_in[-4:].tolist())
        if opening.endswith("<think>\n"):  # The template has opened the reasoning already.
            text = re.sub(r"\A<think>\n?", "", text)
        if finished and not text.rstrip().endswith(self.end_of_turn):
            return roll_in, text + self.end_of_turn
        return roll_in, text.rstrip() if finished and self.end_of_turn else text

    def tokenize(self, parts: Sequence[str | np.ndarray]) -> list[np.ndarray]:
        """Ids for each rendered part. A text that repeats is tokenised once."""
        texts = list(dict.fromkeys(part for part in parts if isinstance(part, str)))
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: np.array(encoding.ids, np.int32) for text, encoding in zip(texts, encodings, strict=True)}
        return [ids[part] if isinstance(part, str) else part for part in parts]

    def token_texts(self, ids: np.ndarray) -> list[str]:
        """What each token adds to the text. One that ends inside a character adds nothing."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids.tolist()]

    def is_rendered(self, text: str) -> bool:
        return text.startswith(self._openers)

    def unrender(self, text: str) -> Messages:
        """The messages of a prompt that this format has rendered, for another to render. One turn only."""
        stripped = self._strip_special(text)
        messages = self._as_messages(stripped)
        if stripped != text and self._apply(messages, reply=True) != text:
            raise UserError("the prompt is not one turn in the policy's chat template, so it cannot be converted")
        return messages

    def _render_prompt(self, prompt: str | Messages) -> str:
        if isinstance(prompt, str):
            if self.is_rendered(prompt):
                return prompt if prompt.startswith(self._bos) else self._bos + prompt
            prompt = self._as_messages(prompt)
        if self.system_prompt is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        if prompt[-1]["role"] == "assistant":  # a reply that has begun
            return self._apply(prompt[:-1], reply=True) + prompt[-1]["content"]
        return self._apply(prompt, reply=True)

    def _as_messages(self, text: str) -> Messages:
        """Plain text is the user's message. RL stacks log rendered prompts less their special tokens: undo that."""
        for pattern in self._stripped_templates:
            if match := pattern.fullmatch(text):
                return [
                    {"role": role, "content": content}
                    for role, content in match.groupdict().items()
                    if content or role == "user"
                ]
        return [{"role": "user", "content": text}]

    def _render_reply(self, messages: Messages) -> str:
        """Templates drop or rewrite an assistant's reasoning, so they only supply what stands between the turns."""
        if messages[0]["role"] != "assistant":
            raise UserError(f"a completion must start with an assistant message, not a {messages[0]['role']!r} one")
        replies, turns = [], [{"role": "user", "content": "?"}]
        for message in messages:
            if message["role"] == "assistant":
                reasoning = message.get("reasoning_content")
                thought = f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""
                replies.append(thought + message["content"])
                message = message | {"content": _SLOT.format(len(replies) - 1), "reasoning_content": None}
            turns.append(message)
        if len(messages) == 1 and not messages[0].get("tool_calls"):
            return replies[0]
        text = self._apply(turns, reply=False)
        if any(_SLOT.format(i) not in text for i in range(len(replies))):
            raise UserError("the chat template drops an assistant message of this completion: give it as text")
        text = text[text.index(_SLOT.format(0)) :].rstrip().removesuffix(self.end_of_turn)
        return re.sub(r"(?:<think>\s*</think>\s*)?\x00(\d+)\x00", lambda slot: replies[int(slot[1])], text)

    def _apply(self, messages: Messages, reply: bool) -> str:
        if not self.template:
            return self._bos + "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), self.template),
                add_generation_prompt=reply,
                tokenize=False,
            )
        except (jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(f"the chat template refuses these messages: {str(error)!r}") from error

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        tokens = sorted((token.content for token in self._backend.get_added_tokens_decoder().values()), key=len)
        return re.compile("|".join(re.escape(token) for token in reversed(tokens) if token.strip()) or "(?!)")

    @cached_property
    def _bos(self) -> str:
        """The token that starts every sequence, or nothing."""
        bos = self.tokenizer.bos_token or ""
        if self.template:
            return bos if self._apply([{"role": "user", "content": "?"}], reply=True).startswith(bos) else ""
        return bos if self._backend.encode("").ids[:1] == [self.tokenizer.bos_token_id] else ""

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The added tokens that start a rendered prompt, with or without its BOS."""
        text = self._apply([{"role": "user", "content": "?"}], reply=True).removeprefix(self._bos)
        first = self._added_tokens.match(text)
        return tuple(token for token in (self._bos, first and first[0]) if token)

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]

    @cached_property
    def _stripped_templates(self) -> list[re.Pattern[str]]:
        patterns = []
        for roles in (["system", "user"], ["user"]):
            with suppress(UserError):  # Some templates have no system role.
                text = self._apply([{"role": role, "content": _SLOT.format(role)} for role in roles], reply=True)
                pieces = self._strip_special(text).split("\x00")
                if pieces[1::2] == roles and pieces[-1].strip():  # Without a closing marker, any text would match.
                    groups = (f"(?P<{piece}>.*?)" if i % 2 else re.escape(piece) for i, piece in enumerate(pieces))
                    patterns.append(re.compile(f"(?=.*{re.escape(pieces[-1])}\\Z)" + "".join(groups), re.DOTALL))
        return patterns

    def _strip_special(self, text: str) -> str:
        return reduce(lambda text, token: text.replace(token, ""), self._special_tokens, text)

    def _find_end_of_turn(self) -> str:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SLOT}]
        token = self._added_tokens.match(self._apply(turns, reply=False).partition(_SLOT)[2].lstrip())
        return token[0] if token else self.tokenizer.eos_token or ""


def _load_tokenizer(folder: Path) -> Any:
    try:
        # AutoTokenizer may rebuild the splitting rules from the model's type; tokenizer.json is what was used.
        if (folder / "tokenizer.json").exists():
            return PreTrainedTokenizerFast.from_pretrained(folder)
        if (folder / "tokenizer.model").exists() or (folder / "vocab.json").exists():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"the tokenizer in {folder} does not load: {error}") from error
    return None
