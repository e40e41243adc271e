"""`init(local_mode=True)`: tasks and actors run on threads of the driver.

The daemon is the usual one, so scheduling, references, retries and errors work as always.
Only its workers differ. Each is a thread here with a channel of its own, which carries calls in
and results out. Whatever user code touches goes through the driver's client: refs, pins,
submissions and waits. So a ref is valid on any thread, however it got there.
"""
