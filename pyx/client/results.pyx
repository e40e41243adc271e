"""`get` and `wait`."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t

from raylite._core.client.client cimport Client, Reply, Running
from raylite._core.client.connection cimport Waiter, deadline_after
from raylite._core.client.refs cimport READY, ObjectRef
from raylite._core.serialization.decoder cimport Decoder, decoder_over
from raylite._core.serialization.encoder cimport encode_plain
from raylite._core.wire.layout cimport (
    RL_CERTAIN, RL_FETCH, RL_FETCHING, RL_FOREVER, RL_REQUEST, rl_now_ns,
)

cdef enum:
    # Asking the daemon about an object that exists does not count as waiting for the object, so
    # even a timeout of zero allows this long for the daemon's answer.
    ANSWER_NS = 2_000_000_000
    SLOW_FETCH_NS = 200_000_000

cdef uint64_t last_stamp = 0


@cython.final
@cython.no_gc
cdef class Watch(Waiter):
    """One call of get() or wait(): ready when `ref` is, or when `counter` has moved."""

    cdef Client client
    cdef ObjectRef ref
    cdef uint64_t* counter
    cdef uint64_t seen
    cdef Running blocked_task  # None until the daemon is told that a task waits

    cdef bint is_ready(self) noexcept:
        return self.ref.state == READY or self.counter[0] != self.seen

    cdef bint sleep(self, ObjectRef ref, uint64_t deadline_ns, bint is_certain) except -1:
        cdef Running task = self.blocked_task
        self.ref = ref
        if deadline_ns != RL_FOREVER and rl_now_ns() >= deadline_ns:
            return False
        if task is None:
            task = self.blocked_task = self.client.current_task()
            if task is not None:
                task.wait_count += 1
        # The daemon ignores a BLOCKED frame whose object is ready, so one is sent for each object.
        if task is not None:
            is_certain &= task.thread == <unsigned long>PyThread_get_thread_ident()
            self.client.tell_blocked(task, &ref.id, RL_CERTAIN if is_certain else 0)
        return self.client.wait(self, deadline_ns, False)

    cdef int finish(self) except -1:
        if self.blocked_task is not None:
            self.client.tell_resumed(self.blocked_task)
        return 0


cdef Watch new_watch(Client client, uint64_t* counter):
    cdef Watch watch = Watch.__new__(Watch)
    watch.client = client
    watch.counter = counter
    watch.seen = counter[0]
    return watch


cdef uint64_t time_to_answer(uint64_t deadline_ns) noexcept:
    return deadline_ns if deadline_ns == RL_FOREVER else max(deadline_ns, rl_now_ns() + ANSWER_NS)


cdef int catch_up(Client client, bint has_asked, uint64_t deadline_ns) except -1:
    """Reads what the daemon has sent.

    Before a wait that may time out, a ping first makes sure that the daemon has handled the WATCH
    frames just sent, so that objects which are ready already count as ready.
    """
    if has_asked and deadline_ns != RL_FOREVER:
        client.await_reply(
            client.ask(RL_REQUEST, NULL, 0, encode_plain(client.runtime.requests.Ping().wire)),
            time_to_answer(deadline_ns),
        )
    return client.pump()


cdef int check_timeout(object timeout_s, str function) except -1:
    if timeout_s is not None and not (hasattr(timeout_s, "__float__") and timeout_s >= 0):
        raise ValueError(
            f"{function}() got timeout={timeout_s!r}. Give seconds, 0 or more, or None to wait "
            "without limit."
        )
    return 0


cdef ObjectRef first_error(list refs):
    for ref in refs:
        if (<ObjectRef>ref).is_error:
            return ref
    return None


cdef int await_all(Client client, list refs, uint64_t deadline_ns) except -1:
    """Returns when all the refs are ready, and raises as soon as any of them is an error."""
    cdef Watch watch = new_watch(client, &client.error_count)
    cdef Py_ssize_t index = len(refs) - 1
    cdef ObjectRef failed = first_error(refs)
    try:
        # The last ref is likely to be ready last, so waiting for it first spares many wake-ups.
        while failed is None and index >= 0:
            if (<ObjectRef>refs[index]).state == READY:
                index -= 1
            elif not watch.sleep(refs[index], deadline_ns, deadline_ns == RL_FOREVER):
                raise client.runtime.timed_out(
                    [ref for ref in refs if (<ObjectRef>ref).state != READY]
                )
            if watch.seen != client.error_count:
                watch.seen = client.error_count
                failed = first_error(refs)
    finally:
        watch.finish()
    if failed is not None:
        if not client.closed:
            errors = [ref.binary() for ref in refs if (<ObjectRef>ref).is_error]
            client.tell(client.runtime.requests.MarkErrorsRead(errors))
        raise client.open_error(failed.data)
    return 0


cdef Decoder open_reply(Client client, Reply reply, uint64_t deadline_ns):
    """A decoder over the value that a FETCH brings, or None if the deadline passes first."""
    cdef Running task = client.current_task()
    deadline_ns = time_to_answer(deadline_ns)
    if task is not None and not client.wait(reply, rl_now_ns() + SLOW_FETCH_NS, False):
        # The object may have to be rebuilt, and that may need this task's CPU.
        task.wait_count += 1
        try:
            client.tell_blocked(task, &reply.id, RL_FETCHING)
            client.wait(reply, deadline_ns, False)
        finally:
            client.tell_resumed(task)
    if not client.await_reply(reply, deadline_ns):
        return None
    if reply.pin is not None:
        return client.open_pin(reply.pin)
    return decoder_over(reply.data, len(reply.data), reply.data, client.refs)


cdef list read_all(Client client, list refs, uint64_t deadline_ns):
    cdef list values = []
    cdef list fetching = None
    cdef Py_ssize_t index
    cdef ObjectRef ref
    cdef Decoder decoder
    for index in range(len(refs)):
        ref = <ObjectRef>refs[index]
        if ref.data is not None:
            decoder = decoder_over(ref.data, len(ref.data), ref.data, client.refs)
            decoder.copies_arrays = True
            values.append(decoder.read(0))
        else:
            values.append(client.ask(RL_FETCH, &ref.id, 0, None))
            if fetching is None:
                fetching = []
            fetching.append(index)
    if fetching is not None:
        for index in fetching:
            decoder = open_reply(client, values[index], deadline_ns)
            if decoder is None:
                raise client.runtime.timed_out([refs[index]])
            values[index] = decoder.read(0)
    return values


cpdef object get(Client client, object wanted, object timeout_s):
    cdef bint is_single = type(wanted) is ObjectRef
    cdef bint has_asked = False
    cdef bint must_wait = False
    cdef uint64_t deadline_ns
    cdef ObjectRef ref
    cdef list refs
    if not is_single and not isinstance(wanted, list):
        raise ValueError(
            f"get() takes an ObjectRef or a list of them, but got {type(wanted).__name__}: "
            f"{wanted!r:.80}. Use list() on any other collection of refs."
        )
    if timeout_s is not None and timeout_s == -1:  # Ray's other spelling of None
        timeout_s = None
    check_timeout(timeout_s, "get")
    client.check_open()
    deadline_ns = deadline_after(timeout_s)
    refs = [wanted] if is_single else list(wanted)  # another thread may change `wanted`
    for item in refs:
        if type(item) is not ObjectRef:
            raise TypeError(
                f"get() takes a list of ObjectRefs, but it holds {type(item).__name__}: "
                f"{item!r:.80}. Pass only what put() and .remote() return."
            )
        ref = <ObjectRef>item
        client.check_own(ref)
        if ref.state != READY or ref.is_error:
            must_wait = True
            has_asked |= client.watch(ref)
    if must_wait:
        catch_up(client, has_asked, deadline_ns)
        await_all(client, refs, deadline_ns)
    values = read_all(client, refs, deadline_ns)
    return values[0] if is_single else values


cdef list checked_for_wait(Client client, object wanted, object count, bint* has_asked):
    global last_stamp
    cdef ObjectRef ref
    cdef list refs
    if not isinstance(wanted, list):
        raise TypeError(
            f"wait() takes a list of ObjectRefs, but got {type(wanted).__name__}: "
            f"{wanted!r:.80}. Put the refs in a list."
        )
    refs = list(wanted)
    last_stamp += 1
    for item in refs:
        if type(item) is not ObjectRef:
            raise TypeError(
                f"wait() takes a list of ObjectRefs, but it holds {type(item).__name__}: "
                f"{item!r:.80}. Pass only what put() and .remote() return."
            )
        ref = <ObjectRef>item
        if ref.stamp == last_stamp:
            raise ValueError(f"wait() got {ref!r} twice. Pass each ref once.")
        ref.stamp = last_stamp
        if ref.table is not client.refs:
            client.check_own(ref)
        if ref.state != READY:
            has_asked[0] |= client.watch(ref)
    if refs and not 0 < count <= len(refs):
        raise ValueError(
            f"wait() got num_returns={count!r} for {len(refs)} refs. "
            f"Give a number from 1 to {len(refs)}."
        )
    return refs


cdef int await_some(Client client, list refs, Py_ssize_t count, uint64_t deadline_ns) except -1:
    cdef Watch watch = new_watch(client, &client.arrival_count)
    cdef ObjectRef unready = None
    cdef uint64_t missing = 0
    cdef uint64_t counted_at = 0
    try:
        while True:
            watch.seen = client.arrival_count
            # Counting the ready refs costs a pass over the list, so it is done again only when
            # enough objects have arrived for the count to be reached.
            if watch.seen - counted_at >= missing or unready.state == READY:
                missing = count
                counted_at = watch.seen
                for item in refs:
                    if (<ObjectRef>item).state != READY:
                        unready = <ObjectRef>item
                    elif missing == 1:
                        return 0
                    else:
                        missing -= 1
            if not watch.sleep(unready, deadline_ns, False):
                return 0
    finally:
        watch.finish()


def wait(Client client not None, wanted, num_returns, timeout_s):
    cdef bint has_asked = False
    cdef list ready = []
    cdef Py_ssize_t count, index, kept = 0
    cdef uint64_t deadline_ns
    cdef list refs
    check_timeout(timeout_s, "wait")
    client.check_open()
    deadline_ns = deadline_after(timeout_s)
    refs = checked_for_wait(client, wanted, num_returns, &has_asked)
    if not refs:
        return [], []
    count = num_returns
    catch_up(client, has_asked, deadline_ns)
    await_some(client, refs, count, deadline_ns)
    for index in range(len(refs)):
        item = refs[index]
        if (<ObjectRef>item).state != READY:
            refs[kept] = item
            kept += 1
            continue
        ready.append(item)
        if len(ready) == count:
            break
    del refs[kept:kept + len(ready)]
    return ready, refs
