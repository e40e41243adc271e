"""Samples environments with one agent, a fixed number of steps at a time. This is the fast way."""

from __future__ import annotations

from typing import Any

import numpy as np

from raylite.rllib._env_copies import EnvCopy
from raylite.rllib._fragments import Episode, Fragment
from raylite.rllib._networks import Array
from raylite.rllib._policy import Policy
from raylite.rllib._recurrent import REWARD


class CopySampler:
    """Steps the copies one after another, and chooses their actions together."""

    def __init__(self, copies: list[EnvCopy], policy: Policy, rng: np.random.Generator) -> None:
        self._copies, self._policy, self._rng = copies, policy, rng
        seeds = rng.integers(2**31, size=len(copies)).tolist()
        self._now = policy.encode([c.reset(seed) for c, seed in zip(copies, seeds, strict=True)])
        self._memory = np.zeros((len(copies), policy.memory_size), np.float32)

    def sample(self, steps: int, noise: Array | None, explores: bool) -> Fragment:
        policy, count = self._policy, len(self._copies)
        seen = np.empty((steps + 1, *self._now.shape), self._now.dtype)
        memory = np.empty((steps + 1, *self._memory.shape), np.float32)
        seen[0], memory[0] = self._now, self._memory
        successors = np.arange(count, (steps + 1) * count).reshape(steps, count)
        terminated, ended = np.zeros((2, steps, count), bool)
        actions, rewards, finals, last_memories = [], list[float](), list[Array](), list[Array]()
        for step in range(steps):
            inputs = policy.preprocess(seen[step], memory[step])
            actions.append(policy.act(inputs, self._rng, noise, explores))
            if policy.memory_size:  # Before the steps, in which a callback may use the policy.
                memory[step + 1] = policy.memory_after(actions[-1])
            observations = []
            for number, action in enumerate(policy.spaces.for_env(actions[-1])):
                observation, reward, is_terminal, is_over = self._copies[number].step(action)
                if is_over:
                    terminated[step, number], ended[step, number] = is_terminal, True
                    successors[step, number] = (steps + 1) * count + len(finals)
                    finals.append(policy.encode([observation]))
                    observation = self._copies[number].reset()
                observations.append(observation)
                rewards.append(reward)
            seen[step + 1] = policy.encode(observations)
            if policy.memory_size:
                memory[step + 1, :, REWARD] = rewards[-count:]
                last_memories.append(memory[step + 1, ended[step]])
                memory[step + 1, ended[step]] = 0
        self._now, self._memory = seen[-1].copy(), memory[-1].copy()
        flat = np.concatenate([*seen, *finals])
        memories = np.zeros((len(flat), 0), np.float32)
        if policy.memory_size:
            memories = np.concatenate([*memory, *last_memories])
        earned = np.array(rewards, np.float32).reshape(steps, count)
        taken = np.concatenate(actions)
        return Fragment(flat, taken, earned, successors, terminated, ended, memories)


class VectorSampler:
    """Steps an environment's own vectorised form, in which the step after an end is the reset.

    Such steps are left out of the fragment, and a few more rows make up for them.
    """

    def __init__(self, env: Any, policy: Policy, rng: np.random.Generator) -> None:
        self._env, self._policy, self._rng = env, policy, rng
        self._now = env.reset(seed=int(rng.integers(2**31)))[0]
        self._has_ended = np.zeros(env.num_envs, bool)
        self._returns, self._lengths = [0.0] * env.num_envs, [0] * env.num_envs
        self.finished: list[Episode] = []

    def sample(self, steps: int, noise: Array | None, explores: bool) -> Fragment:
        policy, count, space = self._policy, self._env.num_envs, self._policy.spaces.actions
        seen, rows, wanted = [np.array(self._now)], [], steps * count
        is_reset = [self._has_ended]
        while wanted > 0:
            actions = policy.act(policy.preprocess(seen[-1]), self._rng, noise, explores)
            for_env = actions + space["start"] if "n" in space else policy.spaces.for_env(actions)
            self._now, rewards, terminated, truncated, _ = self._env.step(for_env)
            wanted -= count - np.count_nonzero(is_reset[-1])
            seen.append(np.array(self._now))
            is_reset.append(terminated | truncated)
            rows.append((actions, np.array(rewards, np.float64), np.array(terminated)))
        self._has_ended = is_reset[-1]
        actions, rewards, terminated = map(np.array, zip(*rows, strict=True))
        is_real, ended = ~np.array(is_reset[:-1]), np.array(is_reset[1:])
        self._account(rewards * is_real, is_real, ended)
        flat = np.concatenate(seen).astype(np.uint8 if policy.spaces.has_bytes else np.float32)
        successors = np.arange(count, len(flat)).reshape(-1, count)
        columns = (rewards.astype(np.float32), successors, terminated, ended)
        memory = np.zeros((len(flat), 0), np.float32)
        return Fragment(flat, np.concatenate(actions), *columns, memory).only(is_real)

    def _account(self, rewards: Array, is_real: Array, ended: Array) -> None:
        returns, lengths = self._returns + rewards.cumsum(0), self._lengths + is_real.cumsum(0)
        for step, number in np.argwhere(ended).tolist():
            episode = Episode(float(returns[step, number]), int(lengths[step, number]), number)
            returns[:, number] -= episode.reward
            lengths[:, number] -= episode.length
            self.finished.append(episode)
        self._returns, self._lengths = returns[-1], lengths[-1]
