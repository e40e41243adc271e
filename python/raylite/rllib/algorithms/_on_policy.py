"""What the policy-gradient algorithms share: settings, the plain loss, and learning in rounds."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import flag, optional, refused
from raylite.rllib import _rules as rules
from raylite.rllib._actor_critic import ActorCritic, SampleBatch
from raylite.rllib._distributions import Distribution
from raylite.rllib._env_runner import EnvRunner
from raylite.rllib._networks import Adam, Array, RunningMeanStd
from raylite.rllib._policy import State
from raylite.rllib._settings import value_at
from raylite.rllib.algorithms.algorithm import Algorithm
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig

Statistics = dict[str, float]


class OnPolicyConfig(AlgorithmConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "lambda_": 0.95,
        "use_gae": True,
        "grad_clip": 0.5,
        "entropy_coeff": 0.01,
        "vf_loss_coeff": 0.5,
        "vf_clip_param": None,
        "model": {
            "free_log_std": True,
            "use_lstm": False,
            "lstm_cell_size": 64,
            "max_seq_len": 20,
            "lstm_use_prev_action": False,
            "lstm_use_prev_reward": False,
        },
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "lambda_": rules.between(0, 1),
        "use_gae": flag,
        "use_critic": refused("Advantages always take the value function as their baseline.", True),
        "entropy_coeff": rules.schedule(rules.between(0)),
        "vf_loss_coeff": rules.between(0),
        "vf_clip_param": rules.unless((None, math.inf), rules.above_zero),
    }
    _MODEL_RULES: ClassVar[dict[str, rules.Rule]] = {
        "free_log_std": flag,
        "use_lstm": flag,
        "lstm_cell_size": rules.count(1),
        "max_seq_len": rules.count(1),
        "lstm_use_prev_action": flag,
        "lstm_use_prev_reward": flag,
    }


class BatchConfig(OnPolicyConfig):
    """For the algorithms whose learner is sent steps, and not gradients."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {"minibatch_size": None, "num_epochs": 1}
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "train_batch_size": rules.count(1),
        "minibatch_size": optional(rules.count(1)),
        "num_epochs": rules.count(1),
    }


class Loss:
    """The mean of -A log p + vf_loss_coeff (V - R)^2 - entropy_coeff entropy, at a step count."""

    def __init__(self, policy: ActorCritic, steps: int) -> None:
        self.policy = policy
        self._entropy_weight = value_at(policy.config.entropy_coeff, steps)

    def scaled(self, batch: SampleBatch) -> SampleBatch:
        """Bring advantages and returns to a scale that does not depend on that of the rewards."""
        advantages = batch.advantages / self.policy.returns.deviation
        return batch._replace(
            advantages=advantages, returns=self.policy.standardized(batch.returns)
        )

    def gradient(self, inputs: Array, batch: SampleBatch, statistics: Statistics | None) -> Array:
        """Differentiate by the weights. Fill in `statistics`, if that is given."""
        policy, config, share = self.policy, self.policy.config, 1 / len(inputs)
        parameters, values = policy.read(policy.model.forward(inputs), inputs)
        distribution = policy.distribution(parameters, batch.actions)
        of_parameters = self._of_parameters(distribution, batch, share, statistics)
        errors, most = values - batch.returns, config.vf_clip_param or math.inf
        if statistics is not None:
            statistics.update(
                vf_loss=float(np.minimum(np.square(errors), most).mean()),
                vf_explained_var=float(1 - errors.var() / (batch.returns.var() + 1e-8)),
                entropy=float(distribution.entropy.mean()),
            )
            statistics["total_loss"] = (
                statistics["policy_loss"]
                + statistics.get("cur_kl_coeff", 0) * statistics.get("kl", 0)
                + config.vf_loss_coeff * statistics["vf_loss"]
                - self._entropy_weight * statistics["entropy"]
            )
        if most < math.inf:
            errors *= np.square(errors) <= most
        return policy.backward(of_parameters, errors * (2 * config.vf_loss_coeff * share))

    def _of_parameters(
        self, now: Distribution, batch: SampleBatch, share: float, statistics: Statistics | None
    ) -> Array:
        if statistics is not None:
            statistics["policy_loss"] = -float((batch.advantages * now.log_probability).mean())
        return now.gradient(batch.advantages * -share, -self._entropy_weight * share)


class OnPolicy(Algorithm):
    """Each round, all workers sample with the same weights, and each trained policy learns."""

    _policy_class = ActorCritic
    _changeable: ClassVar[tuple[str, ...]] = (
        *Algorithm._changeable,
        "train_batch_size",
        "minibatch_size",
        "num_epochs",
        "entropy_coeff",
        "vf_loss_coeff",
        "vf_clip_param",
        "clip_param",
        "kl_coeff",
        "kl_target",
    )

    def _prepare(self) -> dict[str, State]:
        self._optimizers = {key: Adam(self._policies[key].model) for key in self._trained}
        return {f"{self._policies.prefix(k)}adam": a.state for k, a in self._optimizers.items()}

    def _loss(self, key: str) -> Loss:
        return Loss(self._policies[key], self._steps_sampled)

    def _learn(self) -> Statistics:
        config, wanted = self.config, self.config.train_batch_size
        length = config._fragment_length(math.ceil(wanted / config._env_count))
        state, rollouts = self._policies.get_state(), list[Any]()
        while sum(rollout.steps for rollout in rollouts) < wanted:
            self._env_runners.assign(_sample, state, length)
            rollouts += self._env_runners.all_rollouts()
        statistics: Statistics = {}
        for key, batch in self._gathered([rollout.output for rollout in rollouts]).items():
            statistics |= self._optimize(key, batch, self._policies[key].config.num_epochs)
        for rollout in rollouts:  # After the update, since counting changes the observation filter.
            self._count(rollout)
            self._steps_trained += rollout.steps
        return statistics

    def _gathered(self, outputs: list[dict[str, SampleBatch]]) -> dict[str, SampleBatch]:
        """Join each policy's batches, and add their returns to its running mean and deviation."""
        parts, joined = defaultdict(list), {}
        for batches in outputs:
            for key, batch in batches.items():
                parts[key].append(batch)
        for key, own in parts.items():
            columns = zip(*own, strict=True)
            joined[key] = SampleBatch(*map(np.concatenate, columns)) if own[1:] else own[0]
            self._policies[key].returns.merge(RunningMeanStd.of(joined[key].returns))
        return joined

    def _optimize(self, key: str, batch: SampleBatch, epochs: int) -> Statistics:
        """Take that many passes over the batch, in minibatches of whole sequences."""
        policy, loss = self._policies[key], self._loss(key)
        config, count, batch = policy.config, len(batch.actions), loss.scaled(batch)
        is_large = policy.spaces.has_images  # Preprocessed, images take four times the memory.
        if not is_large:
            batch = batch._replace(observations=policy.preprocess(batch.observations, batch.memory))
        sequences, rate = policy.sequences(count), self._now(config.lr)
        parts = min(sequences.shape[1], max(1, count // (config.minibatch_size or count)))
        statistics: Statistics = {}
        for epoch in range(epochs):
            order = self._rng.permutation(sequences, axis=1) if parts > 1 else sequences
            for number in range(parts):
                is_whole = parts == len(order) == 1
                part = batch if is_whole else batch.rows(order[:, number::parts].ravel())
                inputs = part.observations
                inputs = policy.preprocess(inputs, part.memory) if is_large else inputs
                is_last = (epoch, number) == (epochs - 1, parts - 1)
                gradient = loss.gradient(inputs, part, statistics if is_last else None)
                norm = self._optimizers[key].apply(gradient, rate, config.grad_clip)
        statistics.update(grad_gnorm=norm, cur_lr=rate)
        return {self._policies.prefix(key) + name: value for name, value in statistics.items()}


def _sample(runner: EnvRunner, length: int) -> dict[str, SampleBatch]:
    fragments = runner.sample_all(length)
    return {key: runner.policies[key].postprocess(each) for key, each in fragments.items()}
