"""A seeded simulation of a cluster: the real agent, scheduler and head in a fake world.

world.py has time, the network and the journal; node.py a daemon; processes.py its clients;
programs.py what those do; ledger.py the checks; and scenario.py the faults and the run itself.
test_turns.py runs fixed programs in the same world, to check the order in which work starts.
"""
