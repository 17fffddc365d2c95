"""The flags of the commands that generate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from verifier.data.render.config import FORMAT, FormatConfig
from verifier.runtime.errors import UserError
from verifier.runtime.flags import COUNT, FORGOTTEN, FRACTION, NOT_NEGATIVE, POSITIVE, Bounds, Flags

FINGERPRINTED = object()
"""A job knows its kept work by the model or the prompts that the flag gives, so a policy's address may change."""


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(FormatConfig, Flags):
    policy: Annotated[str, FINGERPRINTED]
    """A model's folder or hub name, or an OpenAI-compatible server's URL. URL#MODEL names one of its models."""
    data_path: str
    """The problems: a hub name, a save_to_disk folder, or files."""
    output_path: Annotated[Path, FORGOTTEN]
    """A .jsonl or .parquet file, outside the input. An earlier output there is set aside."""
    prompt_key: str | None = None
    """The column of prompts. By default `prompt`, `question` or `problem`."""
    messages_key: Annotated[str | None, FINGERPRINTED] = None
    """The column of whole chats. The prompt is all before the policy's first reply."""
    metadata_keys: tuple[str, ...] = ()
    """Columns, and keys of a message, that the policy is not to see, such as an `input` that holds tests."""
    answer_key: str | None = None
    """The column of gold answers. By default `answer`."""
    max_problems: Annotated[int | None, FORGOTTEN, COUNT] = None
    """Take only the first so many."""
    grader: str = "math"
    """math (numbers, choices and words), exact, or module:function, called with the completion and gold answer."""
    grader_timeout: Annotated[float, FORGOTTEN, POSITIVE] = 10.0
    """Seconds for one grade."""
    max_length: Annotated[int, COUNT] = 16384
    """Tokens in a sequence, with the prompt; by default at most a local policy's context. Longer is unfinished."""
    max_new_tokens: Annotated[int | None, COUNT] = None
    """Tokens in a reply, as TRL's max_completion_length. A roll-out that reaches it is unfinished too."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], FINGERPRINTED] = "auto"
    """Of a policy in this process; auto is bf16 where that is faster."""
    temperature: Annotated[float, NOT_NEGATIVE] = 0.6
    """The policy's; 0 is greedy."""
    top_p: Annotated[float, Bounds(above=0, at_most=1)] = 0.95
    """Sample among the likeliest tokens that hold this much probability."""
    seed: Annotated[int, NOT_NEGATIVE] = 1337
    """Sets every sample and cut."""
    concurrency: Annotated[int, FORGOTTEN, COUNT] = 64
    """Sequences that each process generates at once: a batch, or requests to the server."""
    request_timeout: Annotated[float, FORGOTTEN, POSITIVE] = 1800.0
    """Seconds to wait for one of the server's answers."""

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that shape a problem's result. The others may change when a job is continued."""
        others = {*self.marked(FORGOTTEN), *self.marked(FINGERPRINTED), *self.marked(FORMAT)}
        return {name: value for name, value in self.flat.items() if name not in others}


@dataclass(frozen=True, kw_only=True)
class CollectConfig(GenerationConfig):
    """Make training data: sample traces, cut them, let the policy finish each cut, and grade the result."""

    num_roll_ins: Annotated[int, NOT_NEGATIVE] = 14
    """Traces for each problem. At 0, roll-outs start from the prompt."""
    num_roll_outs: Annotated[int, COUNT] = 4
    """Cuts in each trace, each finished once. With no roll-ins, roll-outs for each problem."""
    roll_in_policies: Annotated[tuple[str, ...], FINGERPRINTED] = ()
    """Policies that take turns at writing the traces, in place of --policy. They must share its tokenizer."""
    drop_all_failed: Annotated[bool, FORGOTTEN] = False
    """Leave out problems with no correct roll-out."""
    system_prompt: str | None = None
    """Put before each prompt that has none. The data records it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.roll_in_policies) > self.num_roll_ins:
            raise UserError("there are more --roll-in-policies than --num-roll-ins, so some would write nothing")


@dataclass(frozen=True, kw_only=True)
class SearchConfig(GenerationConfig):
    """Solve problems by block-wise beam search, guided by a value model, beside plain majority voting."""

    model_path: str
    """The value model: a model folder, a hub name, or a run folder."""
    calibrated: bool = False
    """Apply the value model's fitted temperature, which the weighted vote and --stop-below feel."""
    num_blocks: Annotated[int, COUNT] = 16
    """N: blocks sampled at each step, over all beams and trees."""
    beam_width: Annotated[int, COUNT] = 2
    """W: blocks sampled for each beam, so that N / W beams are kept. At 1 this is plain sampling."""
    block_size: Annotated[int, COUNT] = 4096
    """Tokens in a block."""
    num_trees: Annotated[int, COUNT] = 1
    """Share the beams among this many independent searches."""
    stop_below: Annotated[float | None, FRACTION] = None
    """Stop a roll-out once its value has stayed under this."""
    stop_patience: Annotated[int | None, COUNT] = None
    """For how many tokens it must have stayed there when a block ends. By default a block."""
    baseline: bool = True
    """Also sample N whole roll-outs a problem, to compare with majority voting and to measure early stopping."""
    cache_gib: Annotated[float, FORGOTTEN, NOT_NEGATIVE] = 4.0
    """Memory for the value model's keys and values of earlier blocks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_blocks % (self.beam_width * self.num_trees):
            raise UserError("--num-blocks must be a multiple of --beam-width times --num-trees")

    @property
    def summary_path(self) -> Path:
        return self.output_path.with_suffix(".summary.json")
