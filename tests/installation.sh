#!/usr/bin/env bash
# Installs the committed code as a user would, from a wheel and from a git URL, and runs it.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install_and_run() {
    venv/bin/pip install --quiet "$1"
    XDG_CACHE_HOME=$(mktemp -d -p "$scratch")  # so that this installation compiles its own kernels
    export XDG_CACHE_HOME
    venv/bin/prefetch bench
    venv/bin/python -m prefetch check | tee check.txt
    grep --quiet "each is compiled" check.txt  # Without kernels, the check would only skip.
    venv/bin/prefetch run script.py 2>&1 | tee run.txt
    grep --quiet "^prefetch: " run.txt
}

echo "import torch; list(torch.utils.data.DataLoader(range(4)))" > script.py

# Into an empty environment.
"${PYTHON:-python3}" -m venv venv
install_and_run "git+file://$repository"

git clone --quiet "$repository" source
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
venv/bin/python -m zipfile --list wheels/*.whl | grep prefetch/py.typed

# Beside the oldest torch, whose packages must all stay as they are.
"${PYTHON:-python3}" -m venv --clear venv
venv/bin/python source/tests/oldest.py | grep ^torch > torch.txt
venv/bin/pip install --quiet --requirement torch.txt
venv/bin/pip freeze | grep -E '^(torch|triton|nvidia)' > before.txt
install_and_run wheels/*.whl
venv/bin/pip freeze | grep -E '^(torch|triton|nvidia)' | grep -v prefetch | diff before.txt -
