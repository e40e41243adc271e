"""The handlers of state queries.

Each has `answer(node, *arguments)`, which runs on the daemon's loop, and so does bounded work. It
returns a plain value, or else a function, which is given one to reply through later.
"""
