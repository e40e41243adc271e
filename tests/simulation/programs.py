"""Random programs that end if the cluster is correct.

To that end, only a task that takes nothing but CPUs may wait for others; an actor waits only for
leaves of its own; a worker's calls depend only on objects that need no actor; and bundles never
take a node's last CPU.
"""

from raylite._protocol import messages, requests
from raylite._protocol.constraints import NODE_ID_LABEL
from simulation.ledger import Origin
from support.specs import group_spec

_DEPTH = 3
_COMMON = {"max_calls": 0, "digest": b"", "env_vars": {}, "refs": [], "may_be_captured": False}


class Program:
    def __init__(self, client, origin=None):
        self.client = client
        self.origin = origin
        self.world = client.world
        self.ledger = client.ledger
        self.random = client.world.random
        self.chance = client.world.chance
        self.depth = 0 if origin is None else origin.depth
        self.group = None

    def run_driver(self, number, steps, lingers):
        client = self.client
        if number < 2 and self.chance(0.4):  # Each has a resource of its own.
            yield from self._create_group(number)
        for _ in range(steps):
            yield from self._step()
            yield self.world.delay(0.02)
        if self.chance(0.8):
            for object_id in self._objects():
                yield from client.get(object_id)
        client.drop_all()
        if not lingers:
            client.exit()
        elif self.group is not None:
            yield from self._remove_group()

    def run_janitor(self):
        """Every detached actor that is left must answer. Then it is killed."""
        for name in self.ledger.detached_names:
            actor = yield from self.client.find(messages.FindName(name))
            if actor is not None:
                yield from self.client.get(self._call(actor, [], [], _DEPTH)[0])
                self._kill(actor, True)
        self.client.exit()

    def run_task(self):
        if self.origin.activity is not None:
            yield from self.origin.activity(self.client)
            return
        yield self.world.delay(self.random.choice((0.0005, 0.005, 0.05)))
        if self.origin.kind == "method" and self.depth < _DEPTH and self.chance(0.2):
            yield from self.client.get(self._submit([], [], _DEPTH)[0])
        elif self.origin.kind == "function" and self.depth < _DEPTH:
            for _ in range(self.random.randrange(5)):
                yield from self._step()

    def some_refs(self):
        return self._some([each for each in self.client.held if each in self.ledger.origins])

    def size(self):
        if self.origin is not None and self.origin.size is not None:
            return self.origin.size
        return self.random.choice((0, 0, 0, 20_000, 200_000, 200_000, 300_000))

    def _step(self):
        client, roll = self.client, self.random.random()
        objects, actors = self._objects(), self._actors()
        depth = self.depth + self.random.choice((1, 2, _DEPTH))
        if roll < 0.3:
            self._submit(self._some(objects), self.some_refs(), depth)
        elif roll < 0.33 and self.origin is None:
            options, dependencies = self._function(True), self._some(objects)
            for _ in range(self.random.randrange(5, 15 + len(self.world.nodes))):
                client.submit(self._origin("function", options, _DEPTH), dependencies, [])
        elif roll < 0.36:
            yield from self._stream(self._some(objects))
        elif roll < 0.42:
            client.put(self.some_refs(), self.size())
        elif roll < 0.6 and objects:
            yield from client.get(self.random.choice(objects))
        elif roll < 0.68 and objects + actors:
            client.drop(self.random.choice(objects + actors))
        elif roll < 0.74:
            yield from self._create_actor(self._some(self._simple(objects)))
        elif roll < 0.93 and actors:
            actor = self.random.choice(actors)
            usable = objects if self.origin is None else self._simple(objects)
            for _ in range(self.random.randrange(1, 5)):
                self._call(actor, self._some(usable), self.some_refs(), depth)
        elif roll < 0.95 and self.ledger.detached_names:
            yield from client.find(
                messages.FindName(self.random.choice(self.ledger.detached_names))
            )
        elif roll >= 0.95 and self.ledger.is_destructive:
            yield from self._destroy(objects, actors)

    def _destroy(self, objects, actors):
        if actors and self.chance(0.4):
            self._kill(self.random.choice(actors), self.chance(0.4))
        elif self.group is not None and self.chance(0.2):
            yield from self._remove_group()
        elif objects:
            object_id = self.random.choice(objects[-3:])
            origin, node = self.ledger.origins[object_id], self.client.node
            origin.is_cancelled = True
            force, recursive = origin.kind == "function" and self.chance(0.5), self.chance(0.5)
            self.world.note(self.client, "cancels", object_id, force, recursive)
            node.cluster.cancel(node.objects.lookup(object_id), force, recursive, "cancel()")

    def _kill(self, object_id, is_final):
        node = self.client.node
        self.world.note(self.client, "kills", object_id, is_final)
        origin = self.ledger.origins[object_id]
        origin.has_crashed = True
        origin.is_doomed |= is_final
        actor = node.scheduler.actors.at(node.objects.lookup(object_id))
        if is_final:
            node.scheduler.actors.end(actor, "kill() was called on it.", True)
        else:
            node.cluster.supervision.restart(actor)

    def _submit(self, dependencies, nested, depth):
        origin = self._origin("function", self._function(depth >= _DEPTH), depth)
        origin.is_simple = depth >= _DEPTH and not dependencies
        return self.client.submit(origin, dependencies, nested)

    def _stream(self, dependencies):
        """Read some items of a generator, and drop it."""
        options = {**self._function(True), "result_count": 1, "yields": "streaming"}
        origin = self._origin("function", options, _DEPTH)
        origin.item_count, origin.lead = (
            self.random.randrange(6),
            self.random.choice((0, 1, 2)),
        )
        (task_id,) = self.client.submit(origin, dependencies, [])
        yield from self.client.read_stream(task_id, self.random.randrange(8))

    def _call(self, actor, dependencies, nested, depth):
        options = {"kind": "method", "name": "call", **self._results()}
        origin = self._origin("method", options, depth)
        origin.actor = self.ledger.origins[actor]
        return self.client.submit(origin, dependencies, nested, actor)

    def _create_actor(self, dependencies):
        is_detached = self.origin is None and self.chance(0.4)
        constraint = self._constraint()
        is_grouped = constraint is not None and constraint[0] is not None
        options = {
            **_COMMON,
            "kind": "constructor",
            "name": "Actor",
            "result_count": 0,
            "max_retries": 0,
            "max_restarts": self.random.choice((0, 1, -1, -1)),
            "is_detached": is_detached,
            "is_ordered": True,
            "concurrency": 1,
            "resources": {} if is_grouped or self.chance(0.5) else {"memory": 1},
            "constraint": constraint,
        }
        origin = self._origin("constructor", options, _DEPTH)
        name = ("", str(origin.number)) if is_detached or self.chance(0.2) else None
        if is_detached:
            self.ledger.detached_names.append(name)
        # A handle among the arguments of a restartable actor could close a cycle of references.
        yield from self.client.create_actor(origin, name, dependencies, self._some(dependencies))

    def _create_group(self, number):
        strategy = self.random.choice(("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"))
        count = self.random.randint(1, min(self.ledger.node_count, 3 - (strategy == "STRICT_PACK")))
        given = group_spec([{"CPU": 0.25, f"slot{number}": 1}] * count, strategy=strategy)
        self.group = self.client.fresh_id(), count
        yield from self.client.ask_head(messages.AddGroup(self.group[0], given, self.client.job_id))
        if self.chance(0.5):
            yield from self.client.ask_head(requests.AwaitGroup(self.group[0]))

    def _remove_group(self):
        self.ledger.has_removed_group = True
        yield from self.client.ask_head(requests.RemoveGroup(self.group[0]))

    def _origin(self, kind, options, depth):
        origin = Origin(kind, self.client, options, depth, self.origin)
        origin.raises = self.chance(0.04) and options["max_retries"] != -1
        return origin

    def _results(self):
        return {
            "result_count": self.random.choice((1, 1, 1, 2)),
            "max_retries": self.random.choice((0, 1, 3, -1, -1)),
        }

    def _function(self, is_leaf):
        constraint = self._constraint()
        shapes = [{"CPU": 1}, {"CPU": 1}, {"CPU": 0.25}]
        shapes += [{"CPU": 1, "disk": 1}, {"GPU": 0.5}, {}] * is_leaf
        shapes += [{"CPU": 1, "memory": self.random.randint(1, 500)}] * is_leaf
        is_grouped = constraint is not None and constraint[0] is not None
        resources = {"CPU": 0.25} if is_grouped else self.random.choice(shapes)
        return {
            **_COMMON,
            **self._results(),
            "kind": "function",
            "name": "task",
            "resources": resources,
            "constraint": constraint,
            "max_calls": int(self.chance(0.05)),
            **({"priority": self.random.randint(-2, 2)} if self.chance(0.1) else {}),
            "may_be_captured": constraint is None and resources == {"CPU": 0.25},
        }

    def _constraint(self):
        roll = self.random.random()
        if self.group is not None and roll < 0.3:
            index = self.random.randrange(-1, self.group[1])
            return (self.group[0], index, self.chance(0.5)), (), None
        if roll < 0.55:
            return None
        if roll < 0.75:
            return None, (), "spread"
        node = self.random.choice([n for n in self.world.nodes.values() if n.role != "driver"])
        if roll < 0.85:
            return None, (("zone", False, (node.settings[2],)),), None
        selector = ((NODE_ID_LABEL, False, (str(node.key),)),)
        is_known = self.client.node.bus.members.get(node.key) in self.client.node.bus.living()
        return (None, selector, None) if roll < 0.9 and is_known else (None, (), selector)

    def _some(self, items):
        return self.random.sample(items, min(self.random.choice((0, 0, 1, 1, 2)), len(items)))

    def _held(self, *kinds):
        origins = self.ledger.origins
        return [b for b in self.client.held if b in origins and origins[b].kind in kinds]

    def _objects(self):
        return self._held("put", "function", "method")

    def _actors(self):
        return self._held("constructor")

    def _simple(self, objects):
        return [object_id for object_id in objects if self.ledger.origins[object_id].is_simple]
