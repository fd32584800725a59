#!/usr/bin/env bash
# Install if needed, then run dustsep with these arguments. RANKS=4 runs it on four MPI ranks.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
install mpich
if [ "${RANKS:-1}" -gt 1 ]; then
  exec "$venv/bin/mpiexec" -n "$RANKS" "$venv/bin/dustsep" "$@"
fi
exec "$venv/bin/dustsep" "$@"
