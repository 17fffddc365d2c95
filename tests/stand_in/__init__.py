"""A stand-in for a GPU: a second device, on which the package and transformers take their GPU branches.

Its tensors hold real values and refuse to mix with the CPU's. It cannot show NCCL's ordering, streams, real kernels or
memory. A device can be registered only for a whole process, so `make test-gpu` runs the tests marked `gpu` apart.
"""

import os

SWITCH = "VERIFIER_TEST_STAND_IN"
"""The environment variable that asks for the stand-in, in this process and in those that it starts."""


def wanted():
    return os.environ.get(SWITCH) == "1"


def install_if_wanted():
    if wanted():
        from tests.stand_in import device  # noqa: F401
