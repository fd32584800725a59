# Sourced by run.sh and test.sh: makes .venv in the checkout, and installs into it when needed.
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$checkout/.venv

install() {
  local extras=$1 python=${PYTHON:-python3}
  local stamp=$venv/installed-$extras
  cmp -s "$checkout/pyproject.toml" "$stamp" && return
  if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "dustsep needs Python 3.11 or newer. Name one with PYTHON=python3.12 $0" >&2
      exit 2
    }
    "$python" -m venv "$venv"
  fi
  echo "Installing dustsep into $venv" >&2
  "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "$checkout[$extras]"
  cp "$checkout/pyproject.toml" "$stamp"
}
