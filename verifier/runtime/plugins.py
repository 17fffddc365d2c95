"""The user's own code, named on the command line."""

import importlib
import sys
from pathlib import Path
from typing import Any

from verifier.runtime.errors import UserError


def import_named(spec: str, flag: str) -> Any:
    """What `module:name` stands for. The module is installed, lies in the working folder, or is a .py file's path."""
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise UserError(f"{flag} {spec} is not of the form module:name")
    folder = Path(module).resolve().parent if module.endswith(".py") else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        imported = importlib.import_module(Path(module).stem if module.endswith(".py") else module)
        if module.endswith(".py") and not Path(module).samefile(imported.__file__ or ""):
            raise ImportError(f"{imported.__file__} has the same name")
        return getattr(imported, name)
    except Exception as error:
        raise UserError(f"{flag} {spec} does not load: {type(error).__name__}: {error}") from error
