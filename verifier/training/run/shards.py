"""A rank's part of the optimiser's tensors, as the safetensors files that torch.distributed.checkpoint reads.

Its own writer holds a rank's whole part in memory twice, and needs the ranks to talk while it writes.
"""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from verifier.runtime.ranks import Ranks

PIECE_BYTES = 1 << 26


class Shard(NamedTuple):
    rows: Tensor
    first_row: int


def local_shards(tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, Shard]:
    """The live rows that this rank holds of each split tensor, and its turn of those that all ranks hold."""
    shards = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if isinstance(tensor, DTensor):  # FSDP splits as torch.chunk does.
            shards[name] = Shard(tensor.to_local(), ranks.rank * -(-len(tensor) // ranks.size))
        elif number % ranks.size == ranks.rank:
            shards[name] = Shard(tensor, 0)
    return {name: shard for name, shard in shards.items() if shard.rows.numel()}


def write_shards(folder: Path, shards: dict[str, Shard], rank: int) -> list[Path]:
    """In pieces, so that only one at a time leaves a GPU."""
    pieces: list[list[str]] = []
    size = PIECE_BYTES
    for name, shard in shards.items():
        if size >= PIECE_BYTES:
            pieces.append([])
            size = 0
        pieces[-1].append(name)
        size += shard.rows.nbytes
    paths = [folder / f"shard-{rank + 1:05}-piece-{number + 1:05}.safetensors" for number in range(len(pieces))]
    for path, names in zip(paths, pieces, strict=True):
        offsets = {
            x: {"saved_offsets": [shards[x].first_row, *[0] * shards[x].rows.ndim][: shards[x].rows.ndim]}
            for x in names
        }
        metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
        save_file({name: shards[name].rows.cpu().contiguous() for name in names}, path, metadata)
    return paths
