"""Step values and character offsets: the work before and after the engine, for `Scorer` and the server alike."""

from dataclasses import replace

from verifier.data.example import Example
from verifier.data.render.encoder import Encoder
from verifier.data.transcript import Transcript
from verifier.inference.base import Extras, Score
from verifier.runtime.errors import UserError, located


def encode_for(extras: Extras, encoder: Encoder, transcripts: list[Transcript]) -> list[Example | None]:
    checked = []
    for number, item in enumerate(transcripts):
        with located(f"item {number}"):
            checked.append(item.as_steps() if extras.steps else item)
            if extras.offsets and not isinstance(checked[-1].completion, str):
                raise UserError("offsets count characters, so they need a completion that is given as text")
    return encoder.encode(checked, offsets=extras.offsets)


def with_extras(extras: Extras, examples: list[Example | None], scores: list[Score | None]) -> list[Score | None]:
    """For steps, `scores` must hold token values."""
    return [_with_extras(extras, x, score) if x and score else None for x, score in zip(examples, scores, strict=True)]


def _with_extras(extras: Extras, example: Example, score: Score) -> Score:
    if extras.offsets and example.offsets is not None:
        score = replace(score, offsets=[(start, stop) for start, stop in example.offsets.tolist()])
    if extras.steps and (values := score.token_values):
        steps = [values[span.start - example.start] for span in example.spans]
        score = replace(score, step_values=steps, token_values=values if extras.token_values else None)
    return score
