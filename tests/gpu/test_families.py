"""Every family's step and values on a GPU, in bf16, against the CPU's in fp32."""

import numpy as np
import pytest
import torch

from tests.models import families
from tests.models.test_backbones import CASES, ROLL_OUTS
from verifier import Trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "changes", "shares"), CASES, ids=[f"{name}-{on}" for name, _, on in CASES])
def test_a_family_trains_validates_and_scores_as_on_the_cpu(tmp_path, family, changes, shares):
    families.save(tmp_path, family, changes)
    batch, found = list(zip(*ROLL_OUTS, strict=True)), []
    for device in ("cpu", None):
        trainer = Trainer.from_pretrained(tmp_path, device=device, max_length=1024, p_dropout=0)
        values = np.concatenate(trainer.scorer().token_values(*batch[:2]))
        found.append((trainer.step(*batch) | trainer.evaluate(*batch), values))
    (expected, expected_values), (metrics, values) = found
    assert trainer.model.backbone.shares == shares and trainer.model.compute_dtype == torch.bfloat16
    for name, tolerance in (("train/loss", 0.002), ("val/loss", 0.002), ("train/norm", 0.1)):
        assert metrics[name] == pytest.approx(expected[name], rel=tolerance), name
    # A new head's values lie close together, so the error is measured against their spread.
    assert np.std(values - expected_values) < 0.2 * np.std(expected_values)
