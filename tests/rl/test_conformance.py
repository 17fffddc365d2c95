"""Under each stack's own advantage code, a fixed audit of 1 in 8 makes an overrated wrong answer lose.

Each group is one wrong answer and seven right ones. Each test runs with the settings that docs/rl.md gives and the
stack's defaults for the rest, and then without the setting or the guard, where the wrong answer wins. With
the default share, which rises, it loses there too.
"""

import asyncio
import json
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import datasets
import httpx
import numpy as np
import pytest
import torch
import trl
from tensordict import TensorDict
from torchrl.data.llm import History
from torchrl.envs.llm import ChatEnv
from torchrl.objectives.llm import MCAdvantage
from trl.trainer import async_grpo_trainer

from tests import launch, makers
from tests.rl.servers import serve_with_workers
from tests.rl.test_audit import remembering
from tests.rl.test_stacks import ART_PYTHON, ROOT, needs_art
from verifier import Scorer
from verifier.rl import trl as adapter
from verifier.rl.torchrl import CenteredAdvantage, VerifierTransform
from verifier.rl.trl import CenteredRolloutLoop, DenseGRPOTrainer, VerifierReward

GROUPS, REPLIES = 80, ["8"] + ["7"] * 7
ASK = [{"role": "user", "content": "q"}]
RISING = {"judge": "exact", "audit_seed": 0}
AUDIT = RISING | {"audit_share": 0.125}


@pytest.fixture(scope="module")
def scorer(overrating_model):
    return remembering(Scorer.from_pretrained(overrating_model))


def reply_ids():
    return makers.tokenizer()([f"{reply}<end>" for reply in REPLIES])["input_ids"]


def of_the_wrong_answer(advantages):
    """Its mean, from the advantages of the groups' roll-outs in turn."""
    return np.reshape(advantages, (-1, len(REPLIES)))[:, 0].mean()


def leave_out(monkeypatch, *modules):
    """Imported beside a stack's advantage code, which does not use them. They need packages that we lack."""
    for name in modules:
        monkeypatch.setitem(sys.modules, name, MagicMock())


def trl_advantage(lm, scorer, folder, kind=trl.GRPOTrainer, audit=AUDIT, groups=GROUPS, **settings):
    """With TRL's default batch. Only the sampling of the replies is replaced."""
    config = trl.GRPOConfig(folder, use_cpu=True, bf16=False, report_to="none", **settings)
    problems = datasets.Dataset.from_list([{"prompt": ASK, "answer": "7"}] * len(REPLIES))
    dense = {"verifier": scorer} if kind is DenseGRPOTrainer else {}
    reward = VerifierReward(scorer, **audit)
    trainer = kind(str(lm), reward, config, problems, processing_class=makers.tokenizer(), **dense)
    trainer.model.train()
    ids = torch.tensor(reply_ids())
    trainer.model.generate = lambda input_ids, **_: torch.cat([input_ids, ids], 1)
    batches = [trainer._generate_and_score_completions(list(problems)) for _ in range(groups)]
    return of_the_wrong_answer([batch["advantages"].view(len(REPLIES), -1).mean(1).numpy() for batch in batches])


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, pytest.param(DenseGRPOTrainer, marks=pytest.mark.slow)])
def test_trl(lm, scorer, tmp_path, monkeypatch, kind):
    with pytest.warns(UserWarning, match="scaling each group") as warned:
        assert trl_advantage(lm, scorer, tmp_path, kind) < 0
    assert sum("goes on with" in str(warning.message) for warning in warned) == 1
    unscaled = trl_advantage(lm, scorer, tmp_path, kind, groups=4, scale_rewards="none")
    with pytest.warns(UserWarning, match="too few audits"):
        assert trl_advantage(lm, scorer, tmp_path, kind, groups=4, scale_rewards="batch") == pytest.approx(unscaled)
    with pytest.raises(ValueError, match="sum_then_normalize"):
        trl_advantage(lm, scorer, tmp_path, kind, multi_objective_aggregation="normalize_then_sum")

    monkeypatch.setattr(adapter, "disable_reward_scaling", lambda *_: None)
    assert trl_advantage(lm, scorer, tmp_path, kind, groups=40, scale_rewards="batch") > 0
    assert trl_advantage(lm, scorer, tmp_path, kind, audit=RISING) < 0


def async_trl_advantage(model, folder, kind):
    """The roll-out loop scores groups as it does in its own process. Also returns what it would log."""
    logged, shared = queue.Queue(), multiprocessing.Value("d", 0)
    loop = kind(
        config=trl.AsyncGRPOConfig(folder, use_cpu=True, bf16=False, report_to="none"),
        model_name="policy",
        dataset=datasets.Dataset.from_list([{"prompt": ASK}]),
        reward_funcs=pickle.loads(pickle.dumps([VerifierReward(model, **AUDIT)])),
        processing_class=makers.tokenizer(),
        eos_token_ids=[makers.END],
        metrics_queue=logged,
        **dict.fromkeys(["model_version_value", "token_allowance", "heartbeat_value"], shared),
        **dict.fromkeys(["rollout_buffer", "failed_event", "exception_info_queue"]),
    )
    count, advantages, compute = len(REPLIES), [], loop.compute_advantages
    loop.compute_advantages = lambda group: advantages.append(compute(group)) or advantages[-1]
    group = async_grpo_trainer.RolloutGroup(
        prompts=[ASK] * count,
        reward_kwargs={"answer": ["7"] * count},
        completions=[[{"role": "assistant", "content": reply}] for reply in REPLIES],
        completions_ids=reply_ids(),
        completions_sequences=[[]] * count,
        **dict.fromkeys(["tool_call_counts", "tool_failure_counts"], (0,) * count),
        **dict.fromkeys(["model_version", "group_id", "row_index"], 0),
        **dict.fromkeys(["env_rewards", "rollout_rewards"], (None,) * count),
    )
    for _ in range(GROUPS):
        loop._loop.run_until_complete(loop._score_group(group))
    loop._loop.close()
    return of_the_wrong_answer(advantages), list(logged.queue)


def test_trls_async_trainer(overrating_model, tmp_path, recwarn):
    advantage, logged = async_trl_advantage(overrating_model, tmp_path, CenteredRolloutLoop)
    assert advantage < 0 and not any("loop_cls" in str(warning.message) for warning in recwarn)
    judged = async_grpo_trainer._reduce_metric("audit/judged_max", [line["audit/judged_max"] for line in logged])
    assert judged == logged[-1]["audit/judged_max"] == pytest.approx(GROUPS, abs=25)

    with pytest.warns(UserWarning, match="CenteredRolloutLoop"):
        assert async_trl_advantage(overrating_model, tmp_path, async_grpo_trainer.AsyncRolloutLoop)[0] > 0


@pytest.mark.parametrize("options", [{}, pytest.param({"trajectory_return": "sum"}, marks=pytest.mark.slow)])
def test_torchrl(scorer, options):
    count, groups = len(REPLIES), GROUPS // 2
    env = ChatEnv(batch_size=(count,), tokenizer=makers.tokenizer())
    env = env.append_transform(VerifierTransform(scorer, **AUDIT))
    state = env.reset(TensorDict(query=["q"] * count, batch_size=count))
    state["history"].full = History.from_chats([[*ASK, {"role": "assistant", "content": x}] for x in REPLIES])
    state["answer"] = ["7"] * count
    rewards = torch.stack([env.step(state.clone())["next", "reward"] for _ in range(groups)])
    steps = TensorDict(query=torch.zeros(groups, count), batch_size=(groups, count))
    steps["next", "reward"], steps["next", "done"] = rewards, torch.ones(groups, count, 1, dtype=torch.bool)

    centered = CenteredAdvantage(count, **options).inv(steps.clone())["advantage"].flatten()
    assert of_the_wrong_answer(centered.numpy()) < 0
    torch.testing.assert_close(centered, (rewards - rewards.mean(1, keepdim=True)).flatten())
    assert of_the_wrong_answer(MCAdvantage(count, **options).inv(steps)["advantage"].numpy()) > 0


@pytest.mark.stacks
def test_verl(overrating_model, bare_import, monkeypatch):
    import verl
    from omegaconf import OmegaConf

    bare_import("verl.experimental.reward_loop.reward_manager.base")
    leave_out(monkeypatch, "orjson", "torchdata.stateful_dataloader", "verl.trainer.ppo.utils")
    leave_out(monkeypatch, "verl.trainer.distillation.losses")
    leave_out(monkeypatch, "verl.workers.rollout.llm_server", "verl.utils.skip.skip_manager", "verl.trainer.ppo.reward")
    from verl.trainer.ppo.ray_trainer import compute_advantage

    from verifier.rl import verl as manager_module

    defaults = OmegaConf.load(Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml")
    tokenizer, count = makers.tokenizer(), GROUPS * len(REPLIES)
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    tensors = {"prompts": torch.tensor([prompt] * count), "responses": torch.tensor(reply_ids() * GROUPS)}
    tensors["attention_mask"] = torch.ones(count, len(prompt) + 2, dtype=torch.long)
    fields = {"raw_prompt": np.array([ASK] * count), "reward_model": np.array([{"ground_truth": "7"}] * count)}
    data = verl.DataProto.from_dict(tensors, fields | {"uid": np.arange(count) // len(REPLIES)})

    async def advantage(estimator, audit=AUDIT, **algorithm):
        reward = {"reward_kwargs": {"verifier": str(overrating_model), **audit}}
        config = OmegaConf.merge(defaults, {"reward": reward, "algorithm": {"adv_estimator": estimator, **algorithm}})
        manager = manager_module.VerifierRewardManager(config, tokenizer)
        scores = [(await manager.run_single(data[i : i + 1]))["reward_score"] for i in range(count)]
        data.batch["token_level_rewards"] = manager.assemble_rm_scores(data, scores)
        by_std = config.algorithm.norm_adv_by_std_in_grpo
        found = compute_advantage(data, estimator, norm_adv_by_std_in_grpo=by_std, config=config.algorithm)
        return of_the_wrong_answer(found.batch["advantages"].mean(1).numpy())

    centred = {"norm_adv_by_std_in_grpo": False}
    assert asyncio.run(advantage("grpo", **centred)) < 0
    assert asyncio.run(advantage("rloo")) < 0
    unsafe = {"grpo": {}, "grpo_vectorized": centred, "gdpo": centred, "grpo_passk": centred}
    for estimator, algorithm in unsafe.items():
        with pytest.raises(ValueError, match="norm_adv_by_std_in_grpo=False"):
            asyncio.run(advantage(estimator, **algorithm))

    with pytest.warns(UserWarning, match="costs verdicts"):
        assert asyncio.run(advantage("grpo", RISING | {"audit_share": [0.125, 1]})) < 0

    monkeypatch.setattr(manager_module, "_check_estimator", lambda *_: None)
    for estimator in ("grpo", "grpo_vectorized", "grpo_passk"):
        assert asyncio.run(advantage(estimator, **unsafe[estimator])) > 0


@pytest.mark.stacks
def test_openrlhf(overrating_model, bare_import, monkeypatch):
    leave_out(monkeypatch, "deepspeed", "openrlhf.trainer.ray.launcher")
    bare_import("openrlhf.models.utils")
    module = bare_import("openrlhf.trainer.ppo_utils.experience_maker")
    prompt, count = "<s><user>q<end>\n<assistant>", GROUPS * len(REPLIES)
    body = {
        "query": [f"{prompt}{x}<end>" for x in REPLIES * GROUPS],
        "prompts": [prompt] * count,
        "labels": ["7"] * count,
    }
    job, url = serve_with_workers(
        model_path=overrating_model, grader="exact", audit_seed=0
    )  # One request has one share.
    try:
        rewards = httpx.post(f"{url}/get_reward", json=body, timeout=60).json()["rewards"]
    finally:
        job.kill()
    assert "--algo.advantage.estimator dr_grpo --reward.clip_range -15 15" in job.output

    def advantage(estimator, clip):
        args = SimpleNamespace(
            algo=SimpleNamespace(advantage=SimpleNamespace(estimator=estimator, gamma=1.0, no_std_norm=False)),
            rollout=SimpleNamespace(n_samples_per_prompt=len(REPLIES)),
            reward=SimpleNamespace(clip_range=(-clip, clip), overlong_buffer_len=None, stop_properly_penalty_coef=None),
        )
        maker = module.RemoteExperienceMaker(*[None] * 4, SimpleNamespace(value=0), SimpleNamespace(args=args), None)
        tokens = torch.ones(count, 2)
        experience = module.Experience(
            index=list(range(count)), rewards=torch.tensor(rewards), action_mask=tokens.bool(), kl=0 * tokens, info={}
        )
        return of_the_wrong_answer(maker.compute_advantages_and_returns([experience])[0].advantages.mean(1).numpy())

    assert all(advantage(estimator, 15) < 0 for estimator in ("dr_grpo", "reinforce_baseline", "rloo"))
    assert advantage("group_norm", 15) > 0
    assert advantage("dr_grpo", 1) > advantage("dr_grpo", 15) / 2  # Clipping takes most of the correction.


@pytest.mark.stacks
@needs_art
def test_art(overrating_model):
    job, url = launch.serve(model_path=overrating_model)
    try:
        command = [ART_PYTHON, "-m", "tests.rl.art_advantages", url, str(GROUPS), *REPLIES]
        unscaled, scaled = json.loads(
            subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT), "TQDM_DISABLE": "1"})
        )
    finally:
        job.kill()
    assert of_the_wrong_answer(unscaled) < 0 < of_the_wrong_answer(scaled)
