"""Examples cut down to HTML that a browser opens at once, however many and however long they are."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from verifier.evaluation.examples import Example, Tokens, changes
from verifier.evaluation.turns import Block

MAX_BYTES = 2_800_000
_MIN_ROOM = 200
_PART_ROOM = 200  # The least text for which a turn or a step is worth showing.
_SPAN_BYTES = 40
_MAX_TOKENS_IN_SPAN = 16
_CHART_POINTS = 300


class Span(NamedTuple):
    text: str
    value: float
    written: bool
    is_drop: bool
    left_out: int
    """The tokens between the previous span and this one."""


def render_within_budget(examples: list[Example], template: jinja2.Template) -> list[Markup]:
    """Each example is sure of an equal part of 60% of the bytes, and may also take an eighth of what is spare."""
    excerpts, left = [], MAX_BYTES
    assured = 0.6 * MAX_BYTES / len(examples)
    for number, example in enumerate(examples):
        waiting = len(examples) - number
        spare = max(0, left - assured * waiting)
        allowed = room = assured + spare / min(8, waiting)
        while True:  # Markup and escapes add to the text by an amount that only rendering shows.
            html = template.render(number=number, e=example, **_excerpt(example, int(room)))
            size = len(html.encode(errors="replace"))
            if size <= allowed or room <= _MIN_ROOM:
                break
            room = max(_MIN_ROOM, min(room, size) * 0.9 * allowed / size)
        if size > left:
            break
        left -= size
        excerpts.append(Markup(html))
    return excerpts


def _excerpt(example: Example, room: int) -> dict[str, Any]:
    """About `room` characters of an example."""
    if example.tokens and example.parts:
        room //= 2
    (prompt,) = _shortened([example.prompt], room // 4)
    telling = _telling_parts(example)[: max(1, room // _PART_ROOM)]
    parts = dict(zip(telling, _shortened([example.parts[index] for index in telling], room), strict=True))
    shown = sorted(parts)
    values = [None if np.isnan(value) else value for value in example.part_values[shown].tolist()]
    return {
        "prompt": prompt,
        "parts": [(index, value, parts[index]) for index, value in zip(shown, values, strict=True)],
        "spans": _spans(example.tokens, room) if example.tokens else [],
        "paths": _chart_paths(example, max(_CHART_POINTS, room // 20)) if example.charted else [],
    }


def _telling_parts(example: Example) -> list[int]:
    """The turns or steps in the order in which they deserve room: what is marked, the last, then by their drop."""
    count = len(example.parts)
    marked = [*example.first_errors.values(), *([example.drop.at] if example.drop else []), count - 1]
    by_drop = np.argsort(changes(example.part_values), kind="stable").tolist()
    return [index for index in dict.fromkeys(marked + by_drop) if 0 <= index < count]


def _shortened(parts: list[list[Block]], room: int) -> list[list[Block]]:
    """Short texts stay whole, and the long ones lose their middles, down to one length that fits.

    The first part matters most, and its texts may be longer.
    """
    most_blocks = max(4, room // 50)
    parts = [_without_middle_blocks(blocks, most_blocks) for blocks in parts]
    limit = _common_limit([len(block.text) for blocks in parts for block in blocks], room)
    limits = [max(limit, room // 16), *[limit] * (len(parts) - 1)]
    return [
        [Block(block.label[:30], _without_middle(block.text, most), block.by_policy) for block in blocks]
        for blocks, most in zip(parts, limits, strict=False)
    ]


def _common_limit(lengths: Sequence[int], room: int) -> int:
    for done, length in enumerate(sorted(lengths)):
        if length > (equal_part := room // (len(lengths) - done)):
            return equal_part
        room -= length
    return max(lengths, default=0)


def _without_middle(text: str, limit: int) -> str:
    half = max(20, limit // 2)
    gap = f" [… {len(text) - 2 * half:,} characters …] "
    return text if len(text) <= 2 * half + len(gap) else text[:half] + gap + text[-half:]


def _without_middle_blocks(blocks: list[Block], limit: int) -> list[Block]:
    half = limit // 2
    gap = Block("", f"[… {len(blocks) - 2 * half:,} more …]", False)
    return blocks if len(blocks) <= 2 * half + 1 else [*blocks[:half], gap, *blocks[-half:]]


def _spans(tokens: Tokens, room: int) -> list[Span]:
    """Short of room, several tokens share a span, and then only those near the start, the drop and the end stay."""
    count = len(tokens.texts)
    text_ends = np.cumsum([0, *map(len, tokens.texts)])
    markup_room = max(1, room - int(text_ends[-1]))
    width = min(_MAX_TOKENS_IN_SPAN, 1 + count * _SPAN_BYTES // markup_room)
    drop = [tokens.drop.at, tokens.drop.at + 1] if tokens.drop else []
    new_writer = np.flatnonzero(np.diff(tokens.written)) + 1
    edges = np.unique([*range(0, count, width), *new_writer, *drop, count])

    distances = np.abs(edges[:-1, None] - np.array([0, *drop, edges[-2]])).min(1)
    nearest = np.argsort(distances, kind="stable")
    sizes = np.diff(text_ends[edges]) + _SPAN_BYTES
    kept = nearest[(np.cumsum(sizes[nearest]) <= room) | (distances[nearest] == 0)]
    spans, shown_to = [], 0
    for index in sorted(kept):
        start, stop = edges[index : index + 2].tolist()
        text = _without_middle("".join(tokens.texts[start:stop]), room)
        is_drop = [start, stop] == drop
        spans.append(Span(text, float(tokens.values[stop - 1]), bool(tokens.written[start]), is_drop, start - shown_to))
        shown_to = stop
    return spans


def _chart_paths(example: Example, points: int) -> list[str]:
    """SVG paths for the values and for the largest drop. Turn i is at x = i, and a value of 1 at y = 0."""
    values, drop = example.part_values, list(example.drop or ())
    known = np.flatnonzero(~np.isnan(values))
    stride = 1 + (len(known) - 1) // points if len(known) else 1
    drawn = np.unique([*known[::stride], *known[-1:], *drop]).astype(int)
    # The line breaks where truncation dropped turns.
    gaps_before = np.cumsum(np.isnan(values))[drawn]
    stretches = np.split(drawn, np.flatnonzero(np.diff(gaps_before)) + 1)
    line = "".join(_path(stretch.tolist(), values) for stretch in stretches if len(stretch))
    return [line, _path(drop, values)] if drop else [line]


def _path(turns: list[int], values: np.ndarray) -> str:
    points = [(turn, round(100 * (1 - values[turn]))) for turn in turns]
    moves = "".join(f" {x - last_x} {y - last_y}" for (last_x, last_y), (x, y) in pairwise(points))
    return f"M{points[0][0]} {points[0][1]}l0 0{moves}".replace(" -", "-")
