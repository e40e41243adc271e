"""Seeds the global generators that an environment may draw from, and spares the program's."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_numpy: Any = np.random  # Its stubs lack the functions that swap the global generator.


class GlobalStreams:
    """Own states for the generators of `random`, NumPy, and PyTorch if it is imported."""

    def __init__(self, seed: list[int]) -> None:
        self._seed = int(np.random.SeedSequence([*seed, 1]).generate_state(1)[0])
        self._states: dict[str, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        generators: dict[str, Any] = {
            "random": (random.getstate, random.setstate, random.seed),
            "numpy": (_numpy.get_bit_generator, _numpy.set_bit_generator, _seed_numpy),
        }
        if (torch := sys.modules.get("torch")) is not None:
            own = torch.default_generator
            generators["torch"] = (own.get_state, own.set_state, own.manual_seed)
        outer = {name: get() for name, (get, _, _) in generators.items()}
        for name, (_, put, seed) in generators.items():
            if name in self._states:
                put(self._states[name])
            else:
                seed(self._seed)
        try:
            yield
        finally:
            for name, (get, put, _) in generators.items():
                self._states[name] = get()
                put(outer[name])


def _seed_numpy(seed: int) -> None:
    """Swapping the generator takes a fiftieth of the time that setting its state does."""
    _numpy.set_bit_generator(np.random.MT19937(seed))
