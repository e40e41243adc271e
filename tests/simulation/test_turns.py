"""Who gets a turn, and how many workers that takes. Time is virtual, so the checks are exact."""

from itertools import accumulate

import pytest

from raylite._protocol import messages, requests
from simulation.ledger import Origin
from simulation.node import Node
from simulation.processes import Driver
from simulation.world import World

pytestmark = pytest.mark.parametrize("layout", [(4,), (0, 4), (0, 2, 2)], ids=str)

FUNCTION = {"kind": "function", "name": "f", "result_count": 1, "max_retries": -1, "refs": []}
FUNCTION |= {"max_calls": 0, "env_vars": {}, "constraint": None}
CLASS = FUNCTION | {"kind": "constructor", "result_count": 0, "resources": {}, "max_restarts": 0}
CLASS |= {"is_detached": False, "is_ordered": True, "concurrency": 1}
METHOD = {"kind": "method", "name": "m", "result_count": 1, "max_retries": 0}
FOR_EVER_S = 10**6


class Stage:
    """A head with the drivers, and further nodes. `layout` has the CPUs of each."""

    def __init__(self, layout):
        self.world = world = World(1)
        world.latency_s, world.stall_chance = 0.0005, 0
        self.nodes = [
            Node(
                world,
                "node" if index else "head",
                {"CPU": cpus, "memory": 1000 * cpus},
                "",
                1 << 30,
            )
            for index, cpus in enumerate(layout)
        ]
        for node in self.nodes:
            node.objects.chores.batch_size, node.scheduler.local.order.crowd_size = 2048, 16
        self.widest = max(layout)
        world.run_for(2)
        self.began_at = world.now

    @property
    def now(self):
        return self.world.now - self.began_at

    def run(self, program):
        Driver(self.nodes[0], program)

    def submit(self, client, duration_s, runs=None, *arguments, size=0, actor=None, **options):
        """Submit a task that adds its start and end to `runs`. `duration_s` may be a body."""

        def activity(worker):
            began_at = self.now
            yield from duration_s(worker) if callable(duration_s) else [duration_s]
            if runs is not None:
                runs.append((began_at, self.now))

        given = METHOD if actor else FUNCTION | {"resources": {"CPU": 1}} | options
        origin = Origin(given["kind"], client, given)
        origin.activity, origin.size = activity, size
        origin.actor = actor and self.world.ledger.origins[actor]
        return client.submit(origin, list(arguments), [], actor)[0]

    def stream(self, client, duration_s, runs=None):
        """Keep 40 small tasks open for ever."""
        open_ids = []
        while True:
            open_ids.append(self.submit(client, duration_s * (1 + self.world.delay(0.3)), runs))
            if len(open_ids) > 40:
                yield from client.get(open_ids.pop(0))

    def group(self, client, cpus):
        spec = {"bundles": [{"CPU": cpus}], "selectors": [()], "strategy": "PACK", "name": ""}
        spec |= {"namespace": "", "is_detached": False}
        group_id = client.fresh_id()
        yield from client.ask_head(messages.AddGroup(group_id, spec, client.job_id))
        return group_id

    def peak(self, duration_s, measure):
        values = []
        for _ in range(int(duration_s * 10)):
            self.world.run_for(0.1)
            values += [measure(node.scheduler.local) for node in self.nodes]
        return max(values)


@pytest.mark.parametrize("duration_s", [0.01, 0.5, 5])
@pytest.mark.parametrize("is_same_job", [True, False])
def test_a_wide_task_is_not_overtaken_without_end(layout, duration_s, is_same_job):
    stage, wide = Stage(layout), []

    def program(client):
        stage.world.later(0.5, lambda: submit(client) if is_same_job else stage.run(other))
        yield from stage.stream(client, duration_s)

    def submit(client):
        stage.submit(client, 0.01, wide, resources={"CPU": stage.widest})
        client.node.wake()

    def other(client):
        yield submit(client) or FOR_EVER_S

    stage.run(program)
    stage.world.run_for(3 + 40 * duration_s)
    assert wide


@pytest.mark.parametrize("duration_s", [0.01, 0.5, 5])
def test_a_placement_group_is_not_overtaken_without_end(layout, duration_s):
    stage, placed = Stage(layout), []

    def program(client):
        yield 0.5
        group_id = yield from stage.group(client, stage.widest)
        placed.append((yield from client.ask_head(requests.AwaitGroup(group_id))))

    stage.run(lambda client: stage.stream(client, duration_s))
    stage.run(program)
    stage.world.run_for(3 + 40 * duration_s)
    assert placed == [True]


def test_tasks_that_are_older_than_a_placement_group_go_first(layout):
    stage, runs = Stage(layout[:1] if layout[0] else (4,)), []

    def program(client):
        for _ in range(100):
            stage.submit(client, 0.1 + stage.world.delay(0.05), runs)
        yield from stage.group(client, 4)
        yield FOR_EVER_S

    stage.run(program)
    stage.world.run_for(10)
    assert len(runs) == 100 and len(stage.nodes[0].bus.me.sites) == 2


@pytest.mark.parametrize("is_group", [False, True])
def test_wide_work_behind_endless_tasks_holds_up_others_only_briefly(layout, is_group):
    stage, runs = Stage(layout), []

    def program(client):
        for _ in layout[1:] or layout:
            stage.submit(client, FOR_EVER_S, constraint=(None, (), "spread"))
        yield 1
        if is_group:
            yield from stage.group(client, stage.widest)
        else:
            stage.submit(client, 1, resources={"CPU": stage.widest})
        yield from stage.stream(client, 0.1, runs)

    stage.run(program)
    stage.world.run_for(60)
    starts = sorted(began_at for began_at, _ in runs)
    gaps = [later - earlier for earlier, later in zip([1, *starts], [*starts, 60], strict=True)]
    assert sum(gap for gap in gaps if gap > 0.5) < 5


@pytest.mark.parametrize("durations_s", [(0.005, 0.005), (0.005, 0.3), (3, 0.02), (3, 3)])
def test_two_jobs_with_backlogs_get_equal_shares(layout, durations_s):
    stage, runs = Stage(layout), ([], [])
    total_s = 10 * max(1, *durations_s)

    def backlog(index):
        def program(client):
            yield index
            for _ in range(int(3 * total_s / durations_s[index])):
                stage.submit(client, durations_s[index], runs[index])
            yield FOR_EVER_S

        return program

    stage.run(backlog(0))
    stage.run(backlog(1))
    stage.world.run_for(total_s)
    first, second = (sum(end - start for start, end in each if start > 1) for each in runs)
    assert 0.35 < second / (first + second) < 0.65


def test_a_call_beside_another_jobs_backlog_waits_for_about_one_task(layout):
    stage, waits_s = Stage(layout), []

    def program(client):
        yield 1
        while True:
            asked_at = stage.now
            yield from client.get(stage.submit(client, 0.005))
            waits_s.append(stage.now - asked_at)

    stage.run(lambda client: stage.stream(client, 0.005))
    stage.run(program)
    stage.world.run_for(3)
    assert sorted(waits_s)[len(waits_s) * 9 // 10] < 0.05


@pytest.mark.parametrize("is_interleaved", [True, False])
def test_a_wide_graph_runs_branch_by_branch(layout, is_interleaved):
    stage, loads, totals = Stage(layout), [], []

    def program(client):
        parts = (stage.submit(client, 0.01, loads, size=200_000) for _ in range(600))
        for part in parts if is_interleaved else list(parts):
            stage.submit(client, 0.01, totals, part)
            client.drop(part)
        yield FOR_EVER_S

    stage.run(program)
    stage.world.run_for(20)
    changes = sorted([(end, 1) for _, end in loads] + [(end, -1) for _, end in totals])
    assert len(totals) == 600
    assert max(accumulate(change for _, change in changes)) <= 30


@pytest.mark.parametrize("least", [1, 1500])
def test_a_pass_visits_few_of_many_queues(layout, least):
    """Some tasks fit nowhere, and those come first."""
    stage, runs = Stage(layout), []

    def program(client):
        for number in range(100):
            stage.submit(client, 0.01, resources={"CPU": 1, "memory": 10_000 + number})
        for number in range(500):
            stage.submit(client, 0.01, runs, resources={"CPU": 1, "memory": least + number})
        yield FOR_EVER_S

    stage.run(program)
    assert stage.peak(40, lambda local: len(local.queues)) < 60
    assert len(runs) == 500


def test_tasks_that_wait_for_a_slow_actor_get_few_workers(layout):
    stage, runs = Stage(layout), []

    def program(client):
        origin = Origin("constructor", client, CLASS)
        actor = yield from client.create_actor(origin, None, [], [])
        stage.submit(client, 60, actor=actor)

        def call(worker):
            worker.hold(actor, None)
            yield from worker.get(stage.submit(worker, 0.01, actor=actor))

        for _ in range(300):
            stage.submit(client, call, runs)
        yield FOR_EVER_S

    stage.run(program)
    assert stage.peak(70, lambda local: len(local.workers)) <= 32
    assert len(runs) == 300


def test_blocked_tasks_do_not_slow_the_ones_that_block_only_briefly(layout):
    stage, runs = Stage(layout), []

    def program(client):
        slow = stage.submit(client, FOR_EVER_S, resources={})

        def wait(worker):
            worker.hold(slow, None)
            yield from worker.get(slow)

        def ask(worker):
            yield from worker.get(stage.submit(worker, 0.001))

        for _ in range(12):
            stage.submit(client, wait)
        yield 10
        for _ in range(50):
            yield from client.get(stage.submit(client, ask, runs))

    stage.run(program)
    stage.world.run_for(14)
    assert len(runs) == 50


@pytest.mark.parametrize(("duration_s", "most"), [(0.0001, 8), (0.3, 80)])
def test_tasks_without_resources_get_a_bounded_number_of_workers(layout, duration_s, most):
    stage, runs = Stage(layout), []

    def program(client):
        for _ in range(2000):
            stage.submit(client, duration_s, runs, resources={})
        yield FOR_EVER_S

    stage.run(program)
    assert stage.peak(15, lambda local: len(local.workers)) <= most
    assert len(runs) == 2000


def test_tasks_without_resources_that_wait_for_each_other_all_start(layout):
    stage, arrivals, runs = Stage(layout), [], []

    def meet(worker):
        arrivals.append(worker)
        while len(arrivals) < 150:
            yield 0.5

    def program(client):
        for _ in range(150):
            stage.submit(client, meet, runs, resources={})
        yield FOR_EVER_S

    stage.run(program)
    stage.world.run_for(40)
    assert len(runs) == 150
