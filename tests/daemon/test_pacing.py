"""An idle daemon's ticks slow down, and any message or unfinished work speeds them up again."""

from types import SimpleNamespace

import pytest

from raylite._core.scheduler.scheduler import TICK_S
from raylite._daemon import pacing


class Daemon:
    """A loop in virtual time, and its server."""

    def __init__(self, monkeypatch, longest_s):
        monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.now, self.timers, self.gaps = 0.0, {}, []
        self.is_busy = False
        pacing.Pacer(self, self, self.tick, longest_s)

    def tick(self, elapsed_s):
        self.gaps.append(round(elapsed_s, 6))
        return self.is_busy

    def later(self, delay_s, callback):
        due = self.now + delay_s
        self.timers[due] = callback
        return SimpleNamespace(cancel=lambda: self.timers.pop(due))

    def run(self, count):
        for _ in range(count):
            (self.now,) = self.timers
            self.timers.pop(self.now)()
        return self.gaps[-count:]


@pytest.mark.parametrize(("longest_s", "rest_s"), [(10, 0.5), (0.25, 0.25)])
def test_a_calm_node_rests_until_a_message_comes(monkeypatch, longest_s, rest_s):
    daemon = Daemon(monkeypatch, longest_s)
    assert daemon.run(30)[-3:] == [rest_s] * 3
    assert daemon.now % rest_s == 0
    daemon.on_next_message()
    assert daemon.run(10) == [TICK_S] * 10


def test_a_node_with_work_under_way_does_not_rest(monkeypatch):
    daemon = Daemon(monkeypatch, 10)
    daemon.is_busy = True
    assert daemon.run(100) == [TICK_S] * 100
