# Sourced by the checks here: sets $root to the checkout, and $scratch to a temporary folder.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step() {
    printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
}

# Takes pairs of PROGRAM:PACKAGE, and installs Debian's package for each program that is missing.
need_programs() {
    local pair missing=() policy=/usr/sbin/policy-rc.d
    for pair; do
        PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    (
        # Debian starts the services that it installs, unless this file forbids it.
        if [[ ! -e $policy ]]; then
            trap 'rm -f "$policy"' EXIT
            install -m 755 <(printf '#!/bin/sh\nexit 101\n') "$policy"
        fi
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
    )
}
