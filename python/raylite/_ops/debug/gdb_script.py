"""The `raylite` commands of gdb. It runs in gdb's own Python: `gdb -x THIS_FILE`.

The script only reads memory, so it works on a core dump and on a stuck daemon. Struct layouts come
from the debug information of raylite._core.node.postmortem, which release builds have too.
"""

from __future__ import annotations

import os
import resource
import signal
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import gdb

_MODULES = {
    "Scheduler": "scheduler.scheduler",
    "Store": "store.store",
    "Blob": "store.store",
    "LocalScheduler": "scheduler.placement",
}
_FATAL = "SIGSEGV SIGBUS SIGFPE SIGILL SIGABRT SIGQUIT"
_ROWS = 40


class Record:
    """An instance of a Cython class, whose fields read as Python values or as other records."""

    def __init__(self, memory: Memory, value: Any) -> None:
        self._memory = memory
        self._value = value

    def __getattr__(self, name: str) -> Any:
        value = self._value
        while name not in value.type:
            if "__pyx_base" not in value.type:
                raise gdb.GdbError(f"No field {name}: this script is of another raylite version.")
            value = value["__pyx_base"]
        field = value[name]
        kind = field.type.strip_typedefs()
        if kind.code == gdb.TYPE_CODE_ENUM:
            return str(field).rpartition("_")[2]
        if kind.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_BOOL):
            return int(field)
        if kind.code != gdb.TYPE_CODE_PTR:
            return self._memory.read(int(field.address), kind.sizeof).hex()  # An id.
        target = kind.target().strip_typedefs()
        if (target.tag or "").startswith("__pyx_obj_"):
            is_none = int(field) in (0, self._memory.none)
            return None if is_none else Record(self._memory, field.dereference())
        return self._memory.decode(int(field)) if target.tag == "_object" else int(field)


class Memory:
    def __init__(self) -> None:
        symbol = gdb.lookup_global_symbol("raylite_roots")
        if symbol is None or not int(symbol.value()["scheduler"]):
            raise gdb.GdbError(
                "This is no running raylite daemon, or gdb cannot find its modules, or they have "
                "been stripped. `info sharedlibrary postmortem` should list one."
            )
        self._block = symbol.symtab.static_block()
        self._types: dict[str, Any] = {}
        self.roots = symbol.value()
        self.none = int(self.roots["none"])
        self.word = "Q" if self.roots["none"].type.sizeof == 8 else "I"
        self.scheduler = self.record("Scheduler", int(self.roots["scheduler"]))
        self.store = self.record("Store", int(self.roots["store"]))

    def read(self, address: int, size: int) -> bytes:
        return bytes(gdb.selected_inferior().read_memory(address, size)) if size else b""

    def at(self, type_name: str, address: int) -> Any:
        if type_name not in self._types:
            self._types[type_name] = gdb.lookup_type(type_name, self._block).pointer()
        return gdb.Value(address).cast(self._types[type_name]).dereference()

    def record(self, name: str, address: int) -> Record:
        parts = f"raylite._core.{_MODULES.get(name, 'scheduler.records')}".split(".")
        prefix = "_".join(f"{len(part)}{part}" for part in parts)
        return Record(self, self.at(f"struct __pyx_obj_{prefix}_{name}", address))

    def decode(self, address: int) -> Any:
        """Containers become iterators, and bytes their length. Anything else becomes its type."""
        if address in (0, self.none):
            return None
        name = self.at("PyObject", address)["ob_type"]["tp_name"].string()
        if name.startswith("raylite._core."):
            return self.record(name.rpartition(".")[2], address)
        if name == "str":
            return self._text(address)
        if name == "float":
            return float(self.at("PyFloatObject", address)["ob_fval"])
        if name == "bytes":
            return int(self.at("PyVarObject", address)["ob_size"])
        if name == "list":
            items = self.at("PyListObject", address)
            count = int(items["ob_base"]["ob_size"])
            return (self.decode(int(items["ob_item"][index])) for index in range(count))
        return self._items(address) if name == "dict" else f"<{name}>"

    def _text(self, address: int) -> str:
        head = self.at("PyASCIIObject", address)
        width = int(head["state"]["kind"])
        if not int(head["state"]["ascii"]):
            address += self.at("PyCompactUnicodeObject", address).type.sizeof - head.type.sizeof
        data = self.read(address + head.type.sizeof, int(head["length"]) * width)
        text = data.decode({1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width], "replace")
        return "".join(each if each.isprintable() else "?" for each in text)

    def _items(self, address: int) -> Iterator[tuple[Any, Any]]:
        """CPython's public headers do not have the layout of a dict's keys."""
        keys = int(self.at("PyDictObject", address)["ma_keys"])
        is_old = int(self.roots["python_version"]) < 0x030B0000
        head = struct.Struct("<" + ("w" * 5 if is_old else "wBBBxIww").replace("w", self.word))
        fields = head.unpack(self.read(keys, head.size))
        if is_old:
            slots = fields[1]
            index_bytes, words = slots * (1 if slots < 256 else 2 if slots < 65536 else 4), 3
        else:
            index_bytes, words = 1 << fields[2], 2 if fields[3] else 3
        entry = struct.Struct("<" + self.word * words)
        data = self.read(keys + head.size + index_bytes, fields[-1] * entry.size)
        for *_, key, value in entry.iter_unpack(data):
            if value:
                yield self.decode(key), self.decode(value)

    def tasks(self, line: Record) -> Iterator[Record]:
        address = line.head
        while address:
            task = self.record("Task", address)
            yield task
            address = task.next

    def records(self) -> Iterator[Record | str]:
        """Yield the object records by id, or the id alone for one that is frozen."""
        table = self.scheduler.objects.records
        page = struct.Struct(f"<IIQQ{self.word}")
        size = self.at("struct __pyx_t_7raylite_5_core_4wire_3ids_IdPage", 0).type.sizeof
        data = self.read(table.pages, table.capacity * size)
        pages = (page.unpack_from(data, offset) for offset in range(0, len(data), size))
        for node, client, first, mask, values in sorted(each for each in pages if each[3]):
            serials = [first + bit for bit in range(64) if mask >> bit & 1]
            words = struct.iter_unpack("<Q", self.read(values, 8 * len(serials)))
            for serial in serials:
                (word,) = next(words)
                object_id = struct.pack("<IIQ", node, client, serial).hex()
                yield object_id if word & 1 else self.record("Record", word)


def _show(rows: Iterator[str], count: int, limit: int | None, indent: str = "  ") -> None:
    for row in islice(rows, limit):
        print(indent + row)
    if limit is not None and count > limit:
        print(f"{indent}... and {count - limit} more")


def _show_tasks(memory: Memory, line: Record, limit: int | None) -> None:
    def describe(task: Record) -> str:
        awaited = "" if task.awaited is None else f", waits for {task.awaited.id}"
        return f"{task.result.id} {task.definition.name} {task.state}{awaited}"

    _show(map(describe, memory.tasks(line)), line.count, limit, "    ")


def queues(memory: Memory, limit: int | None) -> None:
    """Print the tasks that wait for a worker, and the calls that wait for each actor."""
    print(f"Unfinished tasks: {memory.scheduler.tasks.open_count}")
    for queue in memory.scheduler.local.queues:
        needs = ", ".join(
            f"{name}={amount}" for name, amount in queue.scheduling_class.shape.amounts
        )
        print(
            f"  Queue for {needs or 'no resources'} (depth {queue.depth}, priority "
            f"{queue.priority}): {queue.tasks.count} queued, {len(list(queue.workers))} workers, "
            f"{queue.away_count} on other nodes"
        )
        _show_tasks(memory, queue.tasks, limit)
    for actor, _ in memory.scheduler.actors.living:
        lanes = [actor.ready, *(lane for _, lane in actor.caller_queues or ())]
        count = sum(lane.count for lane in lanes)
        print(f"  Actor {actor.class_name} {actor.record.id} {actor.state}: {count} queued")
        for lane in lanes:
            _show_tasks(memory, lane, limit)


def workers(memory: Memory, limit: int | None) -> None:
    """Print each worker, and the tasks that it has been sent."""
    found = [worker for worker, _ in memory.scheduler.local.workers]
    print(f"Workers: {len(found)}")
    for worker in found:
        states = {
            "leaving": worker.is_leaving,
            "starting": not worker.has_started,
            "blocked": worker.is_blocked,
            "busy": worker.sent.count,
            "idle": True,
        }
        state = next(name for name, applies in states.items() if applies)
        actor = "" if worker.actor is None else f", actor {worker.actor.class_name}"
        print(f"  Worker {worker.number} (pid {worker.pid}){actor}: {state}")
        _show_tasks(memory, worker.sent, limit)


def objects(memory: Memory, limit: int | None) -> None:
    """Print the store's totals, and each object with its references, size and place."""

    def describe(record: Record | str) -> str:
        if isinstance(record, str):
            return f"{record} in a pack"
        if record.task is not None and not record.is_ready:
            what = f"pending: {record.task.definition.name} is {record.task.state}"
        elif (attachment := record.attachment) is not None:
            try:
                what = f"actor {attachment.class_name}"
            except gdb.GdbError:
                what = f"definition of {attachment.name}"
        elif (size := record.data) is not None:
            what = f"{size} bytes inline"
        elif record.pack is not None:
            what = f"{record.size} bytes in a pack"
        elif (blob := record.blob) is not None:
            place = "on disk" if blob.block is None else "in memory"
            what = f"{blob.size} bytes {place}, pins={blob.pins}"
        else:
            what = f"{record.size} bytes on another node" if record.is_ready else "pending"
        return f"{record.id} refs={record.ref_count} {what}{', an error' * bool(record.is_error)}"

    store, count = memory.store, memory.scheduler.objects.records.count
    print(
        f"Objects: {count}. The store has {store.allocator.used_bytes} of {store.capacity_bytes} "
        f"bytes in use, {store.pinned_bytes} pinned, and {store.disk_bytes} on disk."
    )
    _show(map(describe, memory.records()), count, limit)


def events(memory: Memory, limit: int | None) -> None:
    """Print the last frames, messages, starts and exits, with their times before the newest."""
    event_log = memory.at("rl_event_log", int(memory.roots["event_log"]))
    kinds = gdb.lookup_global_symbol("rl_event_kinds").value()
    count, size = int(event_log["count"]), event_log["events"].type.range()[1] + 1
    first = max(count - min(size, size if limit is None else limit), 0)
    found = [event_log["events"][index % size] for index in range(first, count)]
    print(f"Events: {count}, the newest last")
    for event in found:
        number = int(event["kind"])
        kind = kinds[number if number <= kinds.type.range()[1] else 0]
        name = kind["name"].string() if int(kind["name"]) else f"kind {number} from pid"
        data = memory.read(int(event["subject"].address), event["subject"].type.sizeof)
        text = data.partition(b"\0")[0].decode("ascii", "replace")
        subject = {"i": f": {data[:16].hex()}", "t": f": {text}"}.get(chr(kind["subject"]), "")
        age_s = (int(found[-1]["at_ns"]) - int(event["at_ns"])) / 1e9
        who = format(int(event["who"]), "x" if name.endswith("key") else "d")
        print(f"  -{age_s:.3f} s {name} {who}{subject}")


def finish() -> None:
    """After `run`: quit as the program ended. With no terminal, show each stop and go on."""
    shown = None
    while gdb.selected_inferior().pid:
        if os.isatty(0):
            return
        number = int(gdb.parse_and_eval("$_siginfo.si_signo"))
        if number != signal.SIGINT and (number == signal.SIGTRAP or number != shown):
            gdb.execute("backtrace 40")
        shown = number  # A handler that has logged a crash raises its signal again.
        try:
            gdb.execute("signal SIGINT" if number == signal.SIGINT else "continue")
        except gdb.error:  # A fatal signal can end the other threads before gdb resumes them.
            if signal.Signals(number).name not in _FATAL.split():
                raise
            _die_of(number)
    code, killer = map(gdb.convenience_variable, ("_exitcode", "_exitsignal"))
    if killer is not None:
        _die_of(int(killer))
    gdb.execute(f"quit {1 if code is None else int(code)}")


def _die_of(number: int) -> None:
    gdb.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _register(name: str, summary: str, action: Callable[[str], None], **settings: Any) -> None:
    members = {"__doc__": summary, "invoke": lambda _, argument, __: action(argument.strip())}
    type("Command", (gdb.Command,), members)(name, gdb.COMMAND_USER, **settings)


def _printing(*parts: Callable[[Memory, int | None], None]) -> Callable[[str], None]:
    def action(argument: str) -> None:
        if not (argument.isdecimal() or argument in ("", "all")):
            raise gdb.GdbError(f"{argument!r} is no count of rows, nor `all`. See `help raylite`.")
        for part in parts:
            part(Memory(), None if argument == "all" else int(argument or _ROWS))

    return action


def main() -> None:
    parts = queues, workers, objects, events
    summary = f"Print a raylite daemon's state. Each list has {_ROWS} rows, or give N or `all`."
    _register("raylite", summary, _printing(*parts), prefix=True)
    for part in parts:
        _register(f"raylite {part.__name__}", part.__doc__ or "", _printing(part))
    _register("raylite finish", finish.__doc__ or "", lambda _: finish())
    # raylite stops nodes and cancels tasks with signals, which must not stop the debugger.
    gdb.execute("handle all nostop noprint pass", to_string=True)
    gdb.execute(f"handle {_FATAL} SIGSTOP stop print", to_string=True)
    gdb.execute("set breakpoint pending on")
    gdb.execute("set print thread-events off")
    gdb.execute("set print inferior-events off")


if __name__ == "__main__":
    main()
