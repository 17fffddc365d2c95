"""The flags of the commands that generate."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from verifier.runtime.errors import UserError, check_at_least


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    policy: str
    """A model's folder or hub name, or an OpenAI-compatible server's URL. URL#MODEL names one of its models."""
    data_path: str
    """The problems: a hub name, a save_to_disk folder, or files."""
    output_path: Path
    """A .jsonl or .parquet file, outside the input. An earlier output there is set aside."""
    prompt_key: str | None = None
    """The column of prompts. By default `prompt`, `question` or `problem`."""
    messages_key: str | None = None
    """The column of whole chats. The prompt is all before the policy's first reply."""
    metadata_keys: tuple[str, ...] = ()
    """Columns, and keys of a message, that the policy is not to see, such as an `input` that holds tests."""
    answer_key: str | None = None
    """The column of gold answers. By default `answer`."""
    max_problems: int | None = None
    """Take only the first so many."""
    tokenizer_path: str | None = None
    """The policy's tokenizer, where it cannot be found from the model."""
    prompt_suffix: str | None = None
    """Added to each prompt's last user message, unless the prompt is rendered or ids. By default the model's."""
    chat_template: str | None = None
    """A Jinja file, or chatml, in place of the model's chat template."""
    chat_template_kwargs: str | None = None
    """The chat template's variables as JSON, such as '{"enable_thinking": false}'. By default the model's."""
    grader: str = "math"
    """math (numbers, choices and words), exact, or module:function, called with the completion and gold answer."""
    grader_timeout: float = 10.0
    """Seconds for one grade."""
    max_length: int = 16384
    """Tokens in a sequence, with the prompt; by default at most a local policy's context. Longer is unfinished."""
    max_new_tokens: int | None = None
    """Tokens in a reply, as TRL's max_completion_length. A roll-out that reaches it is unfinished too."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of a policy in this process; auto is bf16 where that is faster."""
    temperature: float = 0.6
    """The policy's; 0 is greedy."""
    top_p: float = 0.95
    """Sample among the likeliest tokens that hold this much probability."""
    seed: int = 1337
    """Sets every sample and cut."""
    concurrency: int = 64
    """Sequences that each process generates at once: a batch, or requests to the server."""
    request_timeout: float = 1800.0
    """Seconds to wait for one of the server's answers."""

    def __post_init__(self) -> None:
        check_at_least(self, 1, "max_problems", "max_length", "max_new_tokens", "concurrency")
        check_at_least(self, 0, "temperature", "seed")
        if not (0 < self.top_p <= 1 and self.grader_timeout > 0 and self.request_timeout > 0):
            raise UserError("--top-p must be above 0 and at most 1, and time-outs above 0")

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that shape a problem's result. The others may change when a job is continued."""
        free = {"output_path", "max_problems", "concurrency", "request_timeout", "grader_timeout", "cache_gib"}
        free |= {"policy", "roll_in_policies", "drop_all_failed"}  # A policy counts by its model, not its address.
        free |= {"prompt_suffix", "chat_template", "chat_template_kwargs"}  # These count in the prompt format.
        free |= {"messages_key"}  # It counts in each problem's key.
        free |= {"precision"}  # It counts in the policy's identity.
        return {name: value for name, value in asdict(self).items() if name not in free}


@dataclass(frozen=True, kw_only=True)
class CollectConfig(GenerationConfig):
    """Make training data: sample traces, cut them, let the policy finish each cut, and grade the result."""

    num_roll_ins: int = 14
    """Traces for each problem. At 0, roll-outs start from the prompt."""
    num_roll_outs: int = 4
    """Cuts in each trace, each finished once. With no roll-ins, roll-outs for each problem."""
    roll_in_policies: tuple[str, ...] = ()
    """Policies that take turns at writing the traces, in place of --policy. They must share its tokenizer."""
    drop_all_failed: bool = False
    """Leave out problems with no correct roll-out."""
    system_prompt: str | None = None
    """Put before each prompt that has none. The data records it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 0, "num_roll_ins")
        check_at_least(self, 1, "num_roll_outs")
        if len(self.roll_in_policies) > self.num_roll_ins:
            raise UserError("there are more --roll-in-policies than --num-roll-ins, so some would write nothing")


@dataclass(frozen=True, kw_only=True)
class SearchConfig(GenerationConfig):
    """Solve problems by block-wise beam search, guided by a value model, beside plain majority voting."""

    model_path: str
    """The value model: a model folder, a hub name, or a run folder."""
    calibrated: bool = False
    """Apply the value model's fitted temperature, which the weighted vote and --stop-below feel."""
    num_blocks: int = 16
    """N: blocks sampled at each step, over all beams and trees."""
    beam_width: int = 2
    """W: blocks sampled for each beam, so that N / W beams are kept. At 1 this is plain sampling."""
    block_size: int = 4096
    """Tokens in a block."""
    num_trees: int = 1
    """Share the beams among this many independent searches."""
    stop_below: float | None = None
    """Stop a roll-out once its value has stayed under this."""
    stop_patience: int | None = None
    """For how many tokens it must have stayed there when a block ends. By default a block."""
    baseline: bool = True
    """Also sample N whole roll-outs a problem, to compare with majority voting and to measure early stopping."""
    cache_gib: float = 4.0
    """Memory for the value model's keys and values of earlier blocks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 1, "num_blocks", "beam_width", "block_size", "num_trees", "stop_patience")
        check_at_least(self, 0, "cache_gib")
        if self.num_blocks % (self.beam_width * self.num_trees):
            raise UserError("--num-blocks must be a multiple of --beam-width times --num-trees")
        if self.stop_below is not None and not 0 <= self.stop_below <= 1:
            raise UserError("--stop-below must be from 0 to 1")

    @property
    def summary_path(self) -> Path:
        return self.output_path.with_suffix(".summary.json")
