#!/usr/bin/env bash
# Installs the committed code as a user would, from a wheel and from a git URL, and runs it.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install_and_run() {
    "${PYTHON:-python3}" -m venv --clear venv
    venv/bin/pip install --quiet "$1"
    XDG_CACHE_HOME=$(mktemp -d -p "$scratch") venv/bin/prefetch bench
    venv/bin/python -m prefetch check
}

install_and_run "git+file://$repository"

git clone --quiet "$repository" source
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
python3 -m zipfile --list wheels/*.whl | grep prefetch/py.typed
install_and_run wheels/*.whl
