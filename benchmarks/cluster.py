"""Runs workloads across two nodes of this machine, on raylite and Ray, and prints a table.

raylite runs twice: with TLS, as by default, and without. Ray runs without, as by default.
"""

import os

import compare
from cluster_workloads import TITLES

ENGINES = ["raylite", "ray"]


def main():
    names, cpus, windows, window_s = compare.parse_options(__doc__, ENGINES)
    columns = {}
    for name in [*names, "tcp"]:
        heading = "Plain TCP" if name == "tcp" else compare.heading(name)
        variants = {"1": "", "0": ", --no-tls"} if name == "raylite" else {"": ""}
        for tls, remark in variants.items():
            os.environ["RAYLITE_TLS"] = tls
            compare.announce(name + remark)
            samples, _ = compare.run(name, cpus, windows, window_s, "cluster_workloads.py")
            columns[heading + remark] = samples
    compare.print_table(TITLES, columns, cpus, windows)


if __name__ == "__main__":
    main()
