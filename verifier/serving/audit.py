"""The audit that `--grader` asks of the RL routes."""

import math
from functools import partial

import prometheus_client as prometheus

from verifier.data.render.prompt_format import PromptFormat
from verifier.rl._audit import Audit
from verifier.rl._audit_metrics import METRICS
from verifier.rl._reward import group_scaling_message
from verifier.runtime.console import log
from verifier.serving.config import ServeConfig


def make_audit(
    config: ServeConfig, policy_format: PromptFormat | None, registry: prometheus.CollectorRegistry
) -> Audit | None:
    if not config.grader:
        return None
    from verifier.rl._grader_judge import grader_judge  # It needs math-verify, and plain serving does not.

    judge = grader_judge(config.grader, fork=False, prompt_format=policy_format)
    audit = Audit(
        judge, config.audit_share, config.audit_path, config.audit_seed, log.warning, config.constant_baseline
    )
    for name, meaning in METRICS.items():
        gauge = prometheus.Gauge(f"verifier_audit_{name}", meaning, registry=registry)
        gauge.set_function(partial(lambda name: audit.metrics().get(name, math.nan), name))
    if audit.least < 1:
        widest = math.ceil(2 / audit.least - 1)  # OpenRLHF clips after centring.
        share = f"{audit.least:.3g}" + f" to {audit.most:.3g}" * (audit.least < audit.most)
        advice = group_scaling_message("these flags prevent that, and clipping too.", audit)
        log.info(
            f"Auditing {share} of the RL routes' roll-outs. {advice.capitalize()}\n"
            f"  OpenRLHF: --algo.advantage.estimator dr_grpo --reward.clip_range -{widest} {widest}\n"
            "  slime: --custom-rm-path verifier.rl.slime.reward"
        )
    return audit
