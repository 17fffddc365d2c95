"""Block-wise beam search and early stopping, for many problems in step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.generation.config import SearchConfig
from verifier.generation.policies.base import Policy, Request
from verifier.generation.problems import Problem
from verifier.inference.base import Scoring


class Beam(NamedTuple):
    ids: list[int]
    value: float = 0.0
    ended: bool = False
    stopped: bool = False
    open: bool = True


@dataclass
class SearchTree:
    problem: Problem
    number: int
    beams: list[Beam]
    generated: int = 0


def should_stop(values: Sequence[float], config: SearchConfig) -> bool:
    """Whether an open roll-out with these token values, at the end of a block, is given up."""
    patience = config.stop_patience or config.block_size
    return config.stop_below is not None and len(values) >= patience and max(values[-patience:]) < config.stop_below


def stopping_point(values: Sequence[float], config: SearchConfig) -> int | None:
    """After how many tokens a complete roll-out with these values would have been stopped."""
    ends = range(config.block_size, len(values), config.block_size)
    return next((end for end in ends if should_stop(values[:end], config)), None)


def beam_search(problems: Sequence[Problem], policy: Policy, scorer: Scoring, config: SearchConfig) -> list[SearchTree]:
    """Each problem's trees in turn, with every beam closed."""
    beams = config.num_blocks // config.beam_width // config.num_trees
    trees = [
        SearchTree(problem, number, [Beam([])] * beams) for problem in problems for number in range(config.num_trees)
    ]
    step = 0
    while parents := [(tree, i, beam) for tree in trees for i, beam in enumerate(tree.beams) if beam.open]:
        requests = [
            Request(
                tree.problem.ids + beam.ids,
                config.beam_width,
                min(config.block_size, tree.problem.reply_limit - len(beam.ids)),
                (config.seed, tree.problem.number, tree.number, step, i),
            )
            for tree, i, beam in parents
        ]
        grown = []
        for (tree, _, parent), blocks in zip(parents, policy.generate(requests), strict=True):
            for block in blocks:
                tree.generated += len(block.ids)
                ids = parent.ids + block.ids
                room = bool(block.ids) and len(ids) < tree.problem.reply_limit
                grown.append((tree, Beam(ids, ended=block.ended, open=room and not block.ended)))

        candidates: dict[int, list[Beam]] = {id(tree): [] for tree in trees}
        for (tree, _), beam in zip(grown, _valued(grown, scorer, config), strict=True):
            candidates[id(tree)].append(beam)
        for tree in trees:
            closed = [beam for beam in tree.beams if not beam.open]
            best = sorted(candidates[id(tree)], key=lambda beam: (beam.stopped, -beam.value))
            tree.beams = closed + best[: beams - len(closed)]
        step += 1
    return trees


def _valued(grown: list[tuple[SearchTree, Beam]], scorer: Scoring, config: SearchConfig) -> list[Beam]:
    prompts = [np.array(tree.problem.ids, np.int32) for tree, _ in grown]
    completions = [np.array(beam.ids, np.int32) for _, beam in grown]
    references = [tree.problem.reference for tree, _ in grown]
    scores = scorer.details(prompts, completions, token_values=config.stop_below is not None, references=references)
    valued = []
    for (_, beam), score in zip(grown, scores, strict=True):
        assert score
        stopped = beam.open and should_stop(score.token_values or (), config)
        valued.append(beam._replace(value=score.value, stopped=stopped, open=beam.open and not stopped))
    return valued
