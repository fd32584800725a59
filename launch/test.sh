#!/usr/bin/env bash
# Install if needed, then run the tests. Arguments go to pytest: -m "" adds the slow ones.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
install mpich,dev
cd "$checkout"
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 -m "not slow" "$@"
