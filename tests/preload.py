"""What the fork server imports once, for every process that it makes."""

import gc

gc.disable()

import peft  # noqa: F401
import pytest  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
import tyro
from transformers import Qwen2Model  # noqa: F401

import verifier.inference.score_file
import verifier.serving.app
import verifier.train
import verifier.training.dry_run
import verifier.training.loop
from tests import launch, stand_in  # noqa: F401

tyro.cli(verifier.train.TrainConfig, args=[])  # It imports much of itself at its first call.
stand_in.install_if_wanted()
gc.freeze()  # Or each process would go through these objects, and so copy all their pages.
gc.enable()
