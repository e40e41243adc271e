"""The scripts in a host's folder, through which the file's commands and the user's run.

`ray` means raylite by three ways, since a command may put a real Ray first in its PATH: a function
of bash, a program in `bin/`, and a module in `lib/` that Ray's own program imports in Ray's place.
"""

from __future__ import annotations

import shlex
from pathlib import Path

from raylite._ops.launcher.host import END, Host

_ENV = r"""
if [[ -z $_raylite_is_bare && -s $_raylite/python ]]; then
    _raylite_bin=$(<"$_raylite/python")
    _raylite_bin=${_raylite_bin%/*}
    PATH=$_raylite_bin:$PATH
    [[ -e $_raylite_bin/../pyvenv.cfg ]] && export VIRTUAL_ENV=${_raylite_bin%/*}
fi
export PATH=$_raylite/bin:$PATH PYTHONPATH=$_raylite/lib${PYTHONPATH:+:$PYTHONPATH}
export RAYLITE_TOKEN_FILE=$_raylite/token RAYLITE_WHEELS=$_raylite/wheels
[[ -s $_raylite/head_address ]] && export RAYLITE_HEAD_ADDRESS=$(<"$_raylite/head_address")
unalias ray raylite 2>/dev/null
for _raylite_name in ray raylite; do
    eval "function $_raylite_name { $(printf %q "$_raylite/bin/ray") \"\$@\"; }"
done
export -f ray raylite
"""

_RUN = rf"""
# Usage: run KIND COMMAND [PID]. The kinds `step` and `bare` are for `raylite up`, and `user` is
# for `exec` and the like. The command is hung up on if the process with that pid ends.
export _raylite_command=$2 _raylite_is_bare= _raylite_end=
[[ $1 == bare ]] && _raylite_is_bare=1
if [[ $1 == user ]]; then
    export RAYLITE_ADDRESS=$_raylite/session
else
    # tee outlasts the connection, so that a step's background processes can still write.
    _raylite_end=$'\n'{shlex.quote(END)}
    exec </dev/null > >(trap '' HUP PIPE; umask 077; exec tee "$_raylite/step.log" 2>/dev/null) 2>&1
fi
if [[ $3 ]]; then
    (while kill -0 "$3"; do sleep 0.5; done; kill -HUP 0) </dev/null &>/dev/null &
    trap "kill $! 2>/dev/null" EXIT
fi
# What the login files print or read is kept apart from the command's own streams.
export _raylite_env=$_raylite/env
bash $_raylite_shell_flags -c '
    [[ $- == *i* && -r ~/.bashrc ]] && . ~/.bashrc
    (
        exec <&5 >&6 2>&7 5<&- 6>&- 7>&-
        export -n _raylite_command _raylite_is_bare _raylite_end _raylite_env
        . "$_raylite_env"
        (eval "$_raylite_command")
        code=$?
        [[ $_raylite_end ]] && echo "$_raylite_end$code"
        exit $code
    )' 5<&0 6>&1 7>&2 </dev/null &>/dev/null
"""

_RAY = r"""
python=
[ -s "$_raylite/python" ] && read -r python <"$_raylite/python"
[ -x "$python" ] && exec "$python" "$_raylite/bootstrap.py" ray "$@"
[ "$1" = stop ] && [ ! -L "$_raylite/session" ] && exit 0
echo "raylite is not installed here. \`raylite up\` does that after initialization_commands." >&2
exit 127
"""

_RAY_MODULE = '''"""Makes `import ray` mean raylite, and Ray's own program the one in ../bin."""

import os
import sys

if os.path.basename(sys.argv[0]) == "ray":
    program = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin", "ray")
    os.execv(program, [program] + sys.argv[1:])

import raylite.compat._path.ray
'''


def files(host: Host, head_ip: str, uses_login_shell: bool) -> dict[str, str]:
    """Return the text of each file, by its path in the folder."""
    place = f"_raylite={shlex.quote(host.folder)}"
    variables = f"export RAY_HEAD_IP={shlex.quote(head_ip)} RAYLITE_HOST={shlex.quote(host.name)}"
    if host.cluster.uses_tls is not None:
        variables += f" RAYLITE_TLS={host.cluster.uses_tls:d}"
    # Ray uses these flags too. Debian's .bashrc, where conda sets itself up, needs -i.
    flags = "--login -i" if uses_login_shell else ""
    return {
        "env": f"{place}\n{variables}{_ENV}",
        "bashrc": f"[[ -r ~/.bashrc ]] && . ~/.bashrc\n. {host.path('env')}\n",
        "run": f"#!/usr/bin/env bash\n{place} _raylite_shell_flags='{flags}'{_RUN}",
        "bin/ray": f"#!/bin/sh\n{place}{_RAY}",
        "bin/raylite": f"#!/bin/sh\n{place}{_RAY}",
        "lib/ray.py": _RAY_MODULE,
        "bootstrap.py": Path(__file__).with_name("bootstrap.py").read_text("utf-8"),
    }
