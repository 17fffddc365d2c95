"""`python -m tests.stand_in train FLAGS` is `verifier train FLAGS` on the stand-in."""

from tests.stand_in import device  # noqa: F401
from verifier.cli import main

main()
