"""State queries: putting a client's query to the nodes, and answering one about this node.

A handler runs on the daemon's loop, so it does bounded work, or walks its table in slices.
"""
