"""What the fork server imports once, for every process that it makes."""

import torch.distributed.fsdp  # noqa: F401
import tyro  # noqa: F401
from transformers import Qwen2Model  # noqa: F401

import verifier.inference.score_file
import verifier.serving.app
import verifier.training.loop  # noqa: F401
from tests import launch, stand_in  # noqa: F401

stand_in.install_if_wanted()
