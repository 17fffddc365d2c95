"""A token-level value model: how likely is this reasoning to end correct?

The names in `__all__` are the Python API. They load on first use, so importing the package loads no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verifier.inference.base import Score
    from verifier.inference.client import Client
    from verifier.inference.scorer import Scorer
    from verifier.training.trainer import Trainer

__all__ = ["Client", "Score", "Scorer", "Trainer"]
_MODULES = {
    "Client": "inference.client",
    "Score": "inference.base",
    "Scorer": "inference.scorer",
    "Trainer": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'verifier' has no attribute {name!r}")
    return getattr(importlib.import_module(f"verifier.{_MODULES[name]}"), name)
