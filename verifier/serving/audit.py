"""The audit that `--grader` asks of the RL routes."""

import math
from functools import partial

import prometheus_client as prometheus

from verifier.data.render.prompt_format import PromptFormat
from verifier.rl._audit import Audit
from verifier.rl._audit_metrics import METRICS
from verifier.runtime.console import log
from verifier.serving.config import ServeConfig


def make_audit(
    config: ServeConfig, policy_format: PromptFormat | None, registry: prometheus.CollectorRegistry
) -> Audit | None:
    if not config.grader:
        return None
    from verifier.rl._grader_judge import GraderJudge  # It needs math-verify, and plain serving does not.

    judge = GraderJudge(config.grader, fork=False, prompt_format=policy_format)
    audit = Audit(judge, config.audit_share, config.audit_path, config.audit_seed, log.warning)
    for name, meaning in METRICS.items():
        gauge = prometheus.Gauge(f"verifier_audit_{name}", meaning, registry=registry)
        gauge.set_function(partial(lambda name: audit.metrics().get(name, math.nan), name))
    if audit.share < 1:
        widest = math.ceil(2 / audit.share - 1)  # OpenRLHF clips after centring.
        log.info(
            f"Auditing {audit.share:.3g} of the RL routes' roll-outs. Rewards run from {1 - 1 / audit.share:.3g} to "
            f"{1 / audit.share:.3g}, and must be neither clipped nor divided by their group's deviation.\n"
            f"  OpenRLHF: --algo.advantage.estimator dr_grpo --reward.clip_range -{widest} {widest}\n"
            "  slime: --disable-grpo-std-normalization"
        )
    return audit
