"""Shows that each algorithm learns with its default settings, and draws the curves.

A run is checked every few thousand steps, and stops when enough checks in a row have passed. Only
then is its greedy policy judged, once, on 100 episodes that no check has seen. The exit code is 1
if a run misses.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

import raylite
from raylite.rllib import register_env
from raylite.rllib.algorithms.registry import get_algorithm_class
from raylite.rllib.env import PettingZooEnv
from raylite.rllib.policy import PolicySpec, RandomPolicy

BLIND, GAME = "CartPole-v1 without velocities", "Connect Four: % won against random play"


class Task(NamedTuple):
    algorithm: str
    env: str
    goal: float
    steps: int
    bar: float  # What a check asks for. It is above the goal, since it is of fewer episodes.
    floor: float  # Of the picture.
    passes: int = 1  # Pendulum needs more: one check can miss the rare starts that a policy fails.
    settings: tuple = ()
    variant: str = ""


def without_velocities(config):
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], space)


def connect_four():
    from pettingzoo.classic import connect_four_v3

    return connect_four_v3.env()


def either_seat(agent, episode):
    return "learner" if (agent == "player_1") == episode.episode_id % 2 else "random"


def percent_won(algorithm, games, rng):
    """Play on PettingZoo's own environment, going first in every other game."""
    env, wins = connect_four(), 0
    for number in range(games):
        env.reset()
        for agent in env.agent_iter():
            seen, reward, terminated, truncated, _ = env.last()
            is_ours = agent == env.possible_agents[number % 2]
            if terminated or truncated:
                wins += is_ours and reward > 0
                env.step(None)
            elif is_ours:
                env.step(algorithm.compute_single_action(seen, policy_id="learner", explore=False))
            else:
                env.step(rng.choice(np.flatnonzero(seen["action_mask"])))
    return 100 * wins / games


register_env(BLIND, without_velocities)
register_env(GAME, lambda config: PettingZooEnv(connect_four()))
LSTM = (("model", {"use_lstm": True}),)
PLAYERS = (
    ("policies", {"learner": None, "random": PolicySpec(RandomPolicy)}),
    ("policy_mapping_fn", either_seat),
)


TASKS = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 475, 100_000, 495, 0),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", -200, 200_000, -170, -1600, 3),
    "ppo-lstm": Task("PPO", BLIND, 400, 500_000, 470, 0, 1, LSTM, " with LSTM"),
    "ppo-game": Task("PPO", GAME, 90, 500_000, 97, 40, 2, PLAYERS, ", multi-agent"),
    "impala": Task("IMPALA", "CartPole-v1", 475, 500_000, 495, 0),
    "appo": Task("APPO", "CartPole-v1", 475, 500_000, 495, 0),
    "a2c": Task("A2C", "CartPole-v1", 475, 500_000, 495, 0),
    "a3c": Task("A3C", "CartPole-v1", 475, 500_000, 495, 0),
    "apex-dqn": Task("APEX_DQN", "CartPole-v1", 475, 300_000, 495, 0),
    "apex-ddpg": Task("APEX_DDPG", "Pendulum-v1", -200, 150_000, -170, -1600, 3),
    "td3": Task("TD3", "Pendulum-v1", -200, 30_000, -170, -1600, 3),
    "sac": Task("SAC", "Pendulum-v1", -200, 30_000, -170, -1600, 3),
}
CHECKS = 50  # At most, in a run.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]


def run(task, seed, **settings):
    def score(episodes, games=300):
        if task.env == GAME:  # Games are short, and a rate of wins needs many.
            return percent_won(algorithm, games, rng)
        return algorithm.evaluate(episodes)["episode_reward_mean"]

    settings, rng = {"seed": seed, **dict(task.settings), **settings}, np.random.default_rng(seed)
    algorithm = get_algorithm_class(task.algorithm)(settings, task.env)
    try:
        curve = [(0, score(4, 100))]
        while True:
            result = algorithm.train()
            steps = result["timesteps_total"]
            is_last = steps + result["timesteps_this_iter"] > task.steps
            if steps - curve[-1][0] < task.steps / CHECKS and not is_last:
                continue
            glance = score(4, 100)
            is_close = glance >= task.bar - 0.1 * (task.goal - task.floor)
            curve.append((steps, score(40) if is_close else glance))
            if is_last or all(value >= task.bar for _, value in curve[-task.passes :]):
                return {"steps": steps, "return": score(100, 100), "curve": curve}
    finally:
        algorithm.stop()


def has_passed(task, outcome):
    return outcome["return"] >= task.goal and outcome["steps"] <= task.steps


def table(results):
    lines = [
        "| Algorithm | Environment | Goal | Within steps | Seeds that met it "
        "| Steps: median (range) | Return: mean (worst) |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, runs in results.items():
        task = TASKS[name]
        steps, returns = ([each[key] for each in runs] for key in ("steps", "return"))
        lines.append(
            f"| {task.algorithm}{task.variant} | {task.env} | {task.goal} | {task.steps:,} "
            f"| {sum(has_passed(task, each) for each in runs)} of {len(runs)} "
            f"| {statistics.median(steps):,.0f} ({min(steps):,} to {max(steps):,}) "
            f"| {statistics.mean(returns):.0f} ({min(returns):.0f}) |"
        )
    return "\n".join(lines)


def panel(task, runs):
    """Draw one task's curves in 200 by 120 units."""
    most = max(each["steps"] for each in runs)
    span = 1.1 * (task.goal - task.floor)

    def height(value):
        return f"{120 - 120 * max(0, value - task.floor) / span:.0f}"

    title = f"{task.algorithm}, {task.env.partition(':')[0]}"
    yield f'<text x="100" y="-8" text-anchor="middle">{title}</text>'
    yield '<path d="M0 0V120H200" fill="none" stroke="#444"/>'
    yield f'<path d="M0 {height(task.goal)}H200" stroke="#888" stroke-dasharray="3"/>'
    for level in (task.floor, task.goal):
        yield f'<text x="-4" y="{height(level)}" dy="4" text-anchor="end">{level}</text>'
    yield f'<text x="200" y="135" text-anchor="end">{most:,} steps</text>'
    for number, each in enumerate(runs):
        points = " ".join(f"{200 * x / most:.0f},{height(y)}" for x, y in each["curve"])
        yield f'<polyline points="{points}" fill="none" stroke="{COLOURS[number % len(COLOURS)]}"/>'


def picture(results):
    height = 6 + 172 * -(-len(results) // 3)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="790" height="{height}" font-size="11" '
        'font-family="sans-serif">',
        f'<rect width="790" height="{height}" fill="white"/>',
    ]
    for number, (name, runs) in enumerate(results.items()):
        row, column = divmod(number, 3)
        lines.append(f'<g transform="translate({50 + 260 * column} {28 + 172 * row})">')
        lines += [*panel(TASKS[name], runs), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--curves", type=Path, help="an .svg file to draw")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/rllib-learning"),
        help="keeps each task's latest runs; the table and curves show all that are there",
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    raylite.init("local")
    for name in options.tasks:
        runs = []
        for seed in range(options.seeds):
            runs.append(last := run(TASKS[name], seed))
            print(f"{name}, seed {seed}: {last['return']:.1f} after {last['steps']:,} steps")
        (options.folder / f"{name}.json").write_text(json.dumps(runs))
    files = {name: options.folder / f"{name}.json" for name in TASKS}
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    print(table(results))
    if options.curves:
        options.curves.write_text(picture(results))
    return not all(has_passed(TASKS[name], each) for name in results for each in results[name])


if __name__ == "__main__":
    sys.exit(main())
