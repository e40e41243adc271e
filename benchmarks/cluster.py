"""Runs workloads across two nodes of this machine, on raylite and Ray, and prints a table."""

import compare
from cluster_workloads import TITLES

ENGINES = ["raylite", "ray"]


def main():
    names, cpus, windows, window_s = compare.parse_options(__doc__, ENGINES)
    columns = {}
    for name in [*names, "tcp"]:
        compare.announce(name)
        samples, _ = compare.run(name, cpus, windows, window_s, "cluster_workloads.py")
        columns["Plain TCP" if name == "tcp" else compare.heading(name)] = samples
    compare.print_table(TITLES, columns, cpus, windows)


if __name__ == "__main__":
    main()
