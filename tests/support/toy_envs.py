"""Environments that take a moment to learn, or that show what was done to them."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple


class Corridor(gymnasium.Env):
    """Only the far end pays: 1 after four right steps. Which action is right alternates.

    Positions are seen far from zero and actions count from 5, so acting needs the preprocessing.
    """

    observation_space = Box(0, 200, (2,))
    action_space = Discrete(2, start=5)

    def __init__(self, config=None):
        self.config = config or {}

    def see(self):
        return np.array([100 + self.position, 50 + self.position % 2], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.see(), {}

    def step(self, action):
        assert action in (5, 6)
        is_right = action == 5 + self.position % 2
        self.position += is_right
        has_won = self.position == 4
        return self.see(), float(has_won), has_won or not is_right, False, {}


class Aim(gymnasium.Env):
    """One shot at a target. A return of 1 is perfect, and always aiming at the middle gets 0."""

    observation_space = Box(2, 6, (1,))
    action_space = Box(1, 7, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(2, 6, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.target, 1 - abs(float(action[0] - self.target[0])), True, False, {}


class Counter(gymnasium.Env):
    """Observation and reward are the step number. The third step terminates or truncates."""

    observation_space = Box(0, 3, (1,))
    action_space = Discrete(2)

    def __init__(self, config):
        self.ends = [name == config["end"] for name in ("terminated", "truncated")]

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1), {}

    def step(self, action):
        self.count += 1
        ends = [end and self.count == 3 for end in self.ends]
        return np.full(1, self.count), self.count, *ends, {}


class Nested(gymnasium.Env):
    observation_space = Dict(
        {"cue": Discrete(3, start=1), "rest": Tuple([Box(0, 1, (2, 2)), MultiDiscrete([2, 3])])}
    )
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rest = np.ones((2, 2), np.float32), self.np_random.integers(2, size=2)
        self.seen = {"cue": int(self.np_random.integers(1, 4)), "rest": rest}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.seen["cue"] - 1), True, False, {}


class Bars(gymnasium.Env):
    """Is the bright bar, anywhere in a noisy picture, level or upright?"""

    observation_space = Box(0, 255, (12, 12, 1), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        image = self.np_random.integers(60, size=(12, 12), dtype=np.uint8)
        row, column, self.answer = self.np_random.integers([12, 7, 2])
        image[row, column : column + 6] = 255
        self.image = (image.T if self.answer else image)[..., None]
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.answer), True, False, {}


class Watched(Corridor):
    """Writes "worker copy pid seed" for each seeding, and obeys the files in config["folder"]."""

    def reset(self, *, seed=None, options=None):
        folder, worker = Path(self.config["folder"]), self.config.worker_index
        if seed is not None:
            with (folder / "seeded").open("a") as file:
                print(worker, self.config.vector_index, os.getpid(), seed, file=file)
        if (folder / "crash").exists():
            os._exit(1)
        if (folder / "raise").exists():
            raise OSError("The sensor is unplugged.")
        if worker == self.config.get("held_worker"):
            self.config["gate"].hold()
        return super().reset(seed=seed)


def seedings(folder):
    return [tuple(map(int, line.split())) for line in (folder / "seeded").read_text().splitlines()]


gymnasium.register("Corridor-v2", entry_point=f"{__name__}:Corridor", reward_threshold=0.8)
