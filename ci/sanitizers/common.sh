# Sourced, in place of ci/common.sh, by the checks that run on a build with AddressSanitizer and
# UBSan.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

python=${PYTHON:-$root/.venv/bin/python}
site=$root/build/address-undefined/site

fail() { echo "$*" >&2; exit 1; }

build_sanitized() {
    local symbols
    step "Build with AddressSanitizer and UBSan"
    RAYLITE_SANITIZE=address,undefined "$python" setup.py --quiet build --build-lib "$site"
    "$python" -m compileall -q "$site"
    symbols=$(nm -D "$site"/raylite/_core/node/server.*.so)
    [[ $symbols == *__asan_report_* && $symbols == *__ubsan_handle_* ]] || fail "Not instrumented."
}

# Takes more options for AddressSanitizer, and then Python's arguments.
# Python's own allocator would hide where objects end. Leaks are ignored, since Python frees
# little before it exits.
sanitized() {
    env PYTHONPATH="$site:$root/tests" PYTHONMALLOC=malloc \
        LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \
        ASAN_OPTIONS="detect_leaks=0:handle_segv=0:allocator_may_return_null=1:quarantine_size_mb=32:$1" \
        UBSAN_OPTIONS="halt_on_error=1:print_stacktrace=1" "$python" "${@:2}"
}
