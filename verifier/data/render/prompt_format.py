"""The one place where text and messages become token ids, and the record of how, which checkpoints carry."""

import copy
import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from verifier.data.endings import ANSWERED, QUESTION, SLOT, Endings, added_tokens, end_of_turn_in
from verifier.data.limits import check_nesting, check_size
from verifier.data.reasoning import CLOSES, OPENS
from verifier.data.render.completions import Completions, Piece
from verifier.data.render.control_tokens import MARK, ControlTokens
from verifier.data.render.logged_prompts import read_logged, strip_special
from verifier.data.render.probes import PROBES
from verifier.data.render.template import Template, read_template
from verifier.data.render.turns import MARKS, Turns
from verifier.data.rows.messages import Content, Messages, as_template_kwargs
from verifier.data.transcript import STEP_TOKEN
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError

RECORD_FILE = "prompt_format.json"


class PromptFormat:
    """A tokenizer with a chat template, a system prompt and the token that ends a finished completion."""

    def __init__(self, tokenizer: Any, record: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added_tokens = added_tokens(tokenizer)
        self.template: str | None = record.get("template", tokenizer.chat_template and tokenizer.get_chat_template())
        self.system_prompt: str | None = record.get("system_prompt")
        self.prompt_suffix: str = record.get("prompt_suffix") or ""
        self.template_kwargs = as_template_kwargs(record.get("chat_template_kwargs"))
        self._bare = Template(tokenizer, self.template)
        Template(tokenizer, self.template, kwargs=self.template_kwargs)  # which checks them
        self.end_of_turn: str = record["end_of_turn"] if "end_of_turn" in record else self._find_end_of_turn()
        self.endings = Endings(tokenizer, self.end_of_turn)

    @classmethod
    def load(
        cls,
        model: Path,
        tokenizer_folder: Path | None = None,
        system_prompt: str | None = None,
        prompt_suffix: str | None = None,
        chat_template_kwargs: Any = None,
        chat_template: str | None = None,
    ) -> "PromptFormat | None":
        """The format that `model` records, else its tokenizer's own, with the settings given. None if it has none."""
        tokenizer = _load_tokenizer(tokenizer_folder or model)
        if tokenizer is None:
            if tokenizer_folder:
                raise UserError(f"{tokenizer_folder} holds no tokenizer")
            return None
        record = json.loads((model / RECORD_FILE).read_text()) if (model / RECORD_FILE).exists() else {}
        given = {
            "template": read_template(chat_template) if chat_template else None,
            "system_prompt": system_prompt,
            "prompt_suffix": prompt_suffix,
            "chat_template_kwargs": chat_template_kwargs,
        }
        if chat_template:
            record.pop("end_of_turn", None)
        loaded = cls(tokenizer, record | {name: value for name, value in given.items() if value is not None})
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
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = self.template  # Other tools read it from there.
        tokenizer.save_pretrained(folder)
        (folder / RECORD_FILE).write_text(json.dumps(self.record, indent=2) + "\n")

    @cached_property
    def record(self) -> dict[str, Any]:
        # The last probe holds a spread of the vocabulary, so that a small one is told apart too.
        size = self._backend.get_vocab_size()
        texts = [*PROBES, self.decode(list(range(0, size, 1 + size // 32)))]
        optional = {"prompt_suffix": self.prompt_suffix, "chat_template_kwargs": self.template_kwargs}
        return {name: value for name, value in optional.items() if value} | {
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

    @cached_property
    def generation_prompt_ids(self) -> np.ndarray:
        """With which a rendered prompt ends."""
        return self.tokenize([_turns(self, self._run_options, "[]").generation_prompt])[0]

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
        check_size(prompt, completion)
        options = self._options(tools, template_kwargs)
        if isinstance(prompt, list) and isinstance(completion, list) and prompt[-1]["role"] == "assistant":
            first = next((i for i, message in enumerate(completion) if message["role"] == "assistant"), 0)
            prompt, completion = prompt + completion[:first], completion[first:]  # The answers to the prompt's calls.
        roll_in, system, options = self._render_prompt(prompt, options)
        roll_out = [Piece(completion)] if isinstance(completion, np.ndarray) else []
        if isinstance(completion, str):
            decoded = isinstance(prompt, str) and self._as_rendered(prompt) is not None
            roll_out = [self._completions.of_text(self._text_of(roll_in, 4), completion, finished, decoded)]
            if decoded:
                roll_out = self._completions.split_stream(roll_out[0], _turns(self, options, "[]"))
        elif isinstance(completion, list):
            turns = _turns(self, options, json.dumps(system, default=str))
            roll_out = self._completions.of_messages(turns, self._text_of(roll_in), completion, finished)
        return [Piece(roll_in, written=False), *roll_out]

    def render_chat(self, prompt: Content, completion: Content, tools: Any, template_kwargs: Any) -> str | None:
        """The chat up to the policy's last reply, in one call of the template. None for what is rendered already."""
        if isinstance(prompt, np.ndarray) or isinstance(completion, np.ndarray) or not self.template:
            return None
        if isinstance(prompt, str) and self._as_rendered(prompt):
            return None
        chat, options = self._as_messages(prompt, self._options(tools, template_kwargs))
        replies = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        if chat[-1]["role"] == replies[0]["role"] == "assistant":  # The prompt has begun the reply.
            begun = chat[-1] | replies[0] | {"content": chat[-1]["content"] + replies[0]["content"]}
            chat, replies = chat[:-1], [begun, *replies[1:]]
        last = max(i for i, x in enumerate(replies) if x["role"] == "assistant" and x.get("weight") != 0)
        chat = [*chat, *replies[: last + 1]]
        return _template(self, options).render(self._completions.prepared(chat, open_from=len(chat)), reply=False)

    def offsets(self, text: str) -> np.ndarray:
        """[tokens, 2]: the characters of a rendered `text` that each of its tokens holds."""
        return np.array(self.control.encode(text)[1], np.int64).reshape(-1, 2)

    def tokenize(self, parts: Sequence[str | np.ndarray]) -> list[np.ndarray]:
        """Ids for each rendered part. A text that repeats is tokenised once."""
        texts = list(dict.fromkeys(part for part in parts if isinstance(part, str)))
        plain = [text for text in texts if MARK not in text]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        ids = {text: np.array(encoding.ids, np.int32) for text, encoding in zip(plain, encodings, strict=True)}
        ids |= {text: np.array(self.control.encode(text)[0], np.int32) for text in texts if MARK in text}
        return [ids[part] if isinstance(part, str) else part for part in parts]

    def token_texts(self, ids: np.ndarray) -> list[str]:
        """What each token adds to the text. One that ends inside a character adds nothing."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids.tolist()]

    def is_rendered(self, text: str) -> bool:
        return text.startswith(self.openers)

    def unrender(self, text: str) -> Messages:
        """The messages of a prompt that this format has rendered, for another to render. One turn only."""
        stripped = strip_special(self._bare, text)
        messages, kwargs = read_logged(_template(self, self._run_options), stripped)
        messages = messages or [{"role": "user", "content": stripped}]
        if stripped != text and _template(self, self._options(None, kwargs)).apply(messages, reply=True) != text:
            raise UserError("the prompt is not one turn in the policy's chat template, so it cannot be converted")
        return messages

    def _options(self, tools: Any, kwargs: Any) -> str:
        """The tools and the template's kwargs as JSON, by which what is learnt about the template is cached."""
        if not tools and not kwargs:
            return self._run_options
        check_nesting([tools, kwargs])
        check_size(tools, kwargs)
        if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
            raise UserError("tools must be a list of JSON schemas")
        options = {
            "tools": self.control.escape(tools) or None,
            "kwargs": self.template_kwargs | as_template_kwargs(kwargs),
        }
        return json.dumps(options, default=str)

    @cached_property
    def _run_options(self) -> str:
        return json.dumps({"kwargs": self.template_kwargs})

    def _render_prompt(self, prompt: Content, options: str) -> tuple[str | np.ndarray, Messages, str]:
        """The roll-in, its system message if that is known, and the options that it turns out to have."""
        if isinstance(prompt, np.ndarray):
            return prompt, [], options
        if isinstance(prompt, str) and (rendered := self._as_rendered(prompt)):
            return rendered, [], options
        messages, options = self._as_messages(prompt, options)
        messages = self._completions.prepared(messages, open_from=len(messages) - 1)
        system = messages[:1] if messages[0]["role"] == "system" else []
        template = _template(self, options)
        if messages[-1]["role"] != "assistant":
            return template.render(messages, reply=True), system, options
        context = template.render(messages[:-1], reply=True)
        begun, _ = _turns(self, options, json.dumps(system, default=str)).reply(context, messages[-1], finished=False)
        return context + begun, system, options

    def _as_messages(self, prompt: str | Messages, options: str) -> tuple[Messages, str]:
        """With the run's system prompt and suffix; and the options, which a logged prompt shows."""
        if isinstance(prompt, str):
            logged, kwargs = read_logged(_template(self, options), prompt)
            if logged:  # Its text holds the tools and the suffix already.
                return self._with_system(logged), self._options(None, json.loads(options)["kwargs"] | kwargs)
            prompt = [{"role": "user", "content": prompt}]
        return self._with_system(self._with_suffix(prompt)), options

    def _as_rendered(self, prompt: str) -> str | None:
        """With one BOS and no padding, if it has been through the template already."""
        text = next(filter(self.is_rendered, (self.endings.unpad_start(prompt), prompt)), None)
        return text and self._bare.bos + text.removeprefix(self._bare.bos)

    def _with_system(self, messages: Messages) -> Messages:
        if self.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def _with_suffix(self, messages: Messages) -> Messages:
        if not self.prompt_suffix:
            return messages
        if (last := max((i for i, m in enumerate(messages) if m["role"] == "user"), default=None)) is None:
            raise UserError("the prompt has no user message to add the prompt suffix to")
        content = messages[last]["content"].removesuffix(self.prompt_suffix) + self.prompt_suffix
        return [*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :]]

    @cached_property
    def _completions(self) -> Completions:
        return Completions(self.endings, self.end_of_turn, self.control)

    @cached_property
    def control(self) -> ControlTokens:
        """The special tokens, and any other added token that the template writes between turns.

        Those that it writes only inside a reply, around reasoning or a call, are the policy's to write.
        """
        between, inside = _turns(self, "{}", "[]").template_texts()
        at_boundaries = {token for text in between for token in self._added_tokens.findall(text)}
        in_replies = {token for text in inside for token in self._added_tokens.findall(text)}
        tokens = {*self._bare.special_tokens} - in_replies | at_boundaries | {self.end_of_turn}
        tokens = {token for token in tokens if not re.fullmatch(f"{OPENS}|{CLOSES}", token)} - {STEP_TOKEN}
        phrases = [text for text in inside if tokens.intersection(self._added_tokens.findall(text))]
        return ControlTokens(self._backend, set(filter(self._added_tokens.fullmatch, tokens)), phrases, MARKS)

    def _text_of(self, roll_in: str | np.ndarray, last_tokens: int = 0) -> str:
        return roll_in if isinstance(roll_in, str) else self.decode(roll_in[-last_tokens:].tolist())

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The added tokens that start a rendered prompt, with or without its BOS."""
        text = self._bare.apply(QUESTION, reply=True).removeprefix(self._bare.bos)
        first = self._added_tokens.match(text)
        return tuple(token for token in (self._bare.bos, first and first[0]) if token)

    @cached_property
    def chat_ending(self) -> str:
        """What the template writes after a whole chat's last end-of-turn token."""
        after = self._bare.apply(ANSWERED, reply=False).partition(SLOT)[2]
        return after.partition(self.end_of_turn)[2] if self.end_of_turn else ""

    def _find_end_of_turn(self) -> str:
        return end_of_turn_in(self._bare.apply(ANSWERED, reply=False), self.tokenizer)


@lru_cache(64)
def _template(prompt_format: PromptFormat, options: str) -> Template:
    template = Template(prompt_format.tokenizer, prompt_format.template, **json.loads(options))
    if template.tools and not template.writes_tools():
        warn_once("No chat template writes the tools for this model, so it reads the prompts without them")
    return template


@lru_cache(64)
def _turns(prompt_format: PromptFormat, options: str, system: str) -> Turns:
    return Turns(_template(prompt_format, options), json.loads(system), prompt_format._added_tokens)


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
