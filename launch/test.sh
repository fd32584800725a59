#!/usr/bin/env bash
# Install if needed, then run the tests. Arguments go to pytest: -m "" adds the slow ones.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
install mpich,dev
cd "$checkout"
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts would compile dustsep afresh
# With worksteal, a file's tests stay with one worker and its fixtures until another runs dry.
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow" "$@"
