# Sourced by scripts/run and scripts/test: keeps the checkout's Python environment up to date.
# shellcheck shell=bash

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${PREFLIGHT_VENV:-$repo/.venv}
machine_python=${PYTHON:-python3}
elsewhere="set PREFLIGHT_VENV to a folder that this user can write"

note() { printf '%s\n' "$*" >&2; }
give_up() { note "preflight: $*"; exit 2; }

pip_install() {
    "$venv/bin/python" -m pip install --quiet --quiet --disable-pip-version-check \
        --constraint "$repo/constraints.txt" "$@" >&2 ||
        give_up "pip could not install $*; its message is above"
}

has_torch() {
    "$1" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null
}

create_environment() {
    command -v "$machine_python" >/dev/null ||
        give_up "$machine_python was not found; install Python 3.10 or newer, or name one in PYTHON"
    "$machine_python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        give_up "$machine_python is older than 3.10; name a newer one, as in PYTHON=python3.11"
    "$machine_python" -c 'import ensurepip, venv' 2>/dev/null ||
        give_up "Python's venv module is missing; install it: sudo apt install python3-venv"
    mkdir -p "$venv" 2>/dev/null || true
    [ -w "$venv" ] || give_up "cannot create $venv; $elsewhere"
    note "Setting up $venv (once) ..."
    "$machine_python" -m venv "$venv" >&2 || give_up "cannot create $venv; $elsewhere"
}

# Usage: ensure_environment EXTRA, which may be empty
ensure_environment() {
    [ "$(uname -s)" = Linux ] ||
        give_up "it reads Linux's /sys and /proc, and this is $(uname -s); use a Linux machine or VM"
    local stamp=$venv/.installed${1:+-$1} wanted
    # The hooks' files are copied at install time, even by an editable install.
    wanted=$(cd "$repo" && { pwd; cat pyproject.toml constraints.txt deploy/bin/* \
        agent/preflight_agent/hooks/*.py preflight/scheduler/slurm/node.py; } | cksum)
    [[ -x $venv/bin/python && -x $venv/bin/pip ]] || create_environment
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    [ -w "$venv" ] || give_up "$venv is out of date, and cannot be written; $elsewhere"
    note "Installing Preflight and its libraries, which can take a minute ..."
    pip_install --editable "$repo${1:+[$1]}"
    # Python may not be allowed to save bytecode later, and would then compile at every start.
    (cd "$repo" && "$venv/bin/python" -m compileall -qq preflight agent cli) || true
    echo "$wanted" >"$stamp"
    echo "$wanted" >"$venv/.installed"
}
