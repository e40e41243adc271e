"""`raylite up` and its family: a cluster on machines that `ssh` reaches.

`config` reads and checks the file, with `document`. `commands` leads to `up`, `down` and
`remote`, which work on a `host` through its `ssh` connection.

Nothing is kept on the launching machine. Each host has a folder for the cluster, which holds the
token, a record of what has been done, and the `scripts` through which every command runs. Two
modules run on the hosts: `bootstrap`, which needs only Python, and `raylite._cli.on_host`.
"""
