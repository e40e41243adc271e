"""A daemon: the real agent and head, with fake workers, blobs and transfers around them."""

from functools import partial

from raylite._core.scheduler.effects import Effects
from raylite._core.scheduler.records import Process
from raylite._core.scheduler.scheduler import TICK_S
from raylite._daemon.head.head import Head
from raylite._daemon.member.agent import Agent
from raylite._protocol import messages
from simulation.processes import WorkerProcess
from simulation.world import SlowJournal
from support.specs import node_facts

NODE_TIMEOUT_S = 2.0


class Blob:
    def __init__(self, node, data, size):
        self.data = data
        self.size = size
        node.blobs.add(self)


class Node:
    def __init__(self, world, role, resources, zone, lineage_bytes):
        self.world = world
        self.role = role
        self.settings = role, resources, zone, lineage_bytes
        self.key = len(world.nodes) + 2
        self.is_up = True
        self.has_joined = self.is_replaced = False
        self.paused_until = self.cut_until = -1.0
        self.death = None  # The reason, once the journal has it.
        self.successor = None
        self.head_key = 0
        self.blobs = set()
        self.clients = {}  # By Process.
        self.transfers = Transfers(self)
        self._is_awake = self._is_ticking = False
        world.nodes[self.key] = self
        facts = node_facts(str(self.key), role, resources, {"zone": zone})
        self.agent = agent = Agent(self.key, facts, lineage_bytes, FakeEffects(self))
        self.bus, self.cluster = agent.bus, agent.cluster
        self.scheduler = self.cluster.scheduler
        self.objects = self.scheduler.objects
        # Small limits make these few objects and queues take the paths that millions would.
        self.objects.packs.budget_bytes = world.random.choice((0, 2000, 50_000, 1 << 30))
        self.objects.packs.pack_bytes = world.random.choice((1, 500, 50_000))
        self.objects.chores.batch_size = world.random.choice((2, 5, 2048))
        self.scheduler.local.order.crowd_size = world.random.choice((0, 16))
        self.bus.transport = partial(world.send, self)
        self.cluster.pull_manager.transfers = self.transfers
        self.bus.on(messages.ReadChunk, self.transfers.read)
        self.bus.on(messages.Chunk, self.transfers.chunk)
        self.bus.on(messages.Report, world.note)
        self.bus.on(messages.NotAdmitted, world.note)
        agent.on_registered.append(self._registered)
        agent.on_member_died.append(self.transfers.member_died)
        agent.on_left = lambda reason, was_drained: self.crash()
        self.head = None
        if role == "head":
            world.head = self
            self.head = Head(self.agent, SlowJournal(world, self), NODE_TIMEOUT_S)
            self._seek_head()
        world.note(self, "starts as a", role)
        self.later(world.random.uniform(0, TICK_S), self._tick, world.now)

    def __str__(self):
        return f"n{self.key}"

    @property
    def is_lost(self):
        return self.successor is None and (self.death is not None or not self.is_up)

    def refuses(self, sender):
        """A link ends with a death, and a node takes no new one from a member that it lacks."""
        member = self.bus.members.get(sender.key)
        return sender.death is not None and (member is None or not member.facts)

    def later(self, delay_s, callback, *arguments):
        self.world.later(delay_s, callback, *arguments, on=self)

    def new_blob(self, data, size):
        return Blob(self, data, size)

    def wake(self, cause=None):
        """A turn comes soon after each event, so several events may share one."""
        if not self._is_awake and cause != self._settle:
            self._is_awake = True
            self.later(self.world.delay(0.0001), self._settle)

    def crash(self):
        self.world.note(self, "ends")
        self.is_up = False
        self.world.ledger.node_ended(self)

    def declared_dead(self, reason, successor):
        self.death = reason
        self.successor = self.world.nodes.get(successor)
        self.world.ledger.node_ended(self)

    def _settle(self):
        self._is_awake = False
        if self.cluster.settle(self.world.now):
            self.wake()
        self.world.ledger.check_sites(self)
        if not self._is_ticking and self.scheduler.local.queues:
            self._is_ticking = True
            self.later(TICK_S, self._tick_cluster)

    def _tick_cluster(self):
        self._is_ticking = self.cluster.tick(self.world.now)
        if self._is_ticking:
            self.later(TICK_S, self._tick_cluster)

    def _tick(self, last_tick_at):
        self.later(TICK_S, self._tick, self.world.now)
        self.agent.tick()
        if self.head is not None:
            self.head.tick(self.world.now - last_tick_at)
        elif self.head_key == self.world.head.key or self.world.chance(0.3):
            self._seek_head()

    def _seek_head(self):
        head = self.world.head
        if (
            not head.is_up
            or max(self.cut_until, head.cut_until, head.paused_until) > self.world.now
        ):
            return
        if self.death is not None:
            self.agent.left(self.death, self.successor is not None)
            return
        head.head.heard(self.key)
        if self.head_key != head.key:
            self.head_key = head.key
            self.agent.head_found(head.key)

    def _registered(self):
        self.has_joined = True


class FakeEffects(Effects):
    def __init__(self, node):
        self._node = node

    def start_worker(self, worker):
        WorkerProcess(self._node, worker)
        return 0

    def stop_worker(self, worker, at_once):
        worker.peer.stop(at_once)
        return 0

    def send_task(self, worker, task):
        worker.peer.receive(task)
        return 0

    def revoke(self, worker, next_ticket):
        return worker.peer.revoke(next_ticket)

    def interrupt(self, worker, task):
        self._node.later(self._node.world.delay(0.001), worker.peer.interrupt, task)
        return 0

    def deliver(self, process, record):
        process.peer.deliver(record)
        return 0

    def forget(self, worker, definition):
        return 0

    def discard(self, blob):
        self._node.blobs.remove(blob)
        return 0

    def unpin(self, blobs):
        return 0

    def write_pack(self, contents, done):
        node = self._node
        node.later(
            node.world.delay(0.002),
            lambda: done(node.new_blob(bytes(contents), len(contents)), None),
        )
        return 0

    def read_pack_now(self, blob, offset, size):
        assert blob in self._node.blobs, "a pack was read after it had been discarded"
        return blob.data[offset : offset + size] if self._node.world.chance(0.5) else None

    def read_pack(self, blob, offset, size, record, done):
        def read():
            assert blob in self._node.blobs, "a pack was discarded while it was being read"
            done(blob.data[offset : offset + size], None)

        self._node.later(self._node.world.delay(0.002), read)
        return 0

    def has_room_for(self, task):
        return True

    def report_unread(self, label, error):
        return 0


class Transfers:
    """Each object crosses as one chunk, after delays for the disks at both ends."""

    def __init__(self, node):
        self._node = node
        self._asked = {}

    def copy(self, object_id, source, size, done):
        self._after_disk(self._ask, object_id, source, size, done)

    def member_died(self, member):
        for object_id in [each for each, asked in self._asked.items() if asked[0] is member]:
            self.chunk(member, object_id, None)

    def unreadable(self, record):
        raise AssertionError(f"{self._node} takes its copy of {record.hex()} to be unreadable")

    def read(self, reader, object_id, size, start):
        objects, holder = self._node.objects, Process(0)
        record = objects.lookup(object_id)
        if record is None or record.blob is None or record.blob.size != size:
            self._node.bus.send(reader, messages.Chunk(object_id, None))
            return

        def reply():
            self._node.bus.send(reader, messages.Chunk(object_id, record.blob.data))
            objects.remove_reference(holder, record)

        objects.add_reference(holder, record)
        self._after_disk(reply)

    def chunk(self, _, object_id, data):
        _, size, done = self._asked.pop(object_id)
        if data is None:
            done(None, None)
        else:
            self._after_disk(done, Blob(self._node, data, size), None)

    def _ask(self, object_id, source, size, done):
        if source.is_alive:
            self._asked[object_id] = source, size, done
            self._node.bus.send(source, messages.ReadChunk(object_id, size, 0))
        else:
            done(None, None)

    def _after_disk(self, callback, *arguments):
        self._node.later(self._node.world.delay(0.005), callback, *arguments)
