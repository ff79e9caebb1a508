# Sourced by scripts/run and scripts/test: `set_up EXTRA` enters .venv, after installing qgen with that extra in it.
cd "$(dirname "$0")/.."

set_up() {
  local stamp=".venv/installed-${1:-core}" python="${PYTHON:-python3}"
  if ! cmp -s pyproject.toml "$stamp"; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qgen needs Python 3.11 or newer; set PYTHON")'
    echo "Installing qgen${1:+[$1]} in .venv ..." >&2
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    # Compiling all of PyTorch to bytecode takes longer than installing it, and little of it is ever imported.
    .venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".${1:+[$1]}" >&2
    cp pyproject.toml "$stamp"
  fi
  PATH="$PWD/.venv/bin:$PATH"
  unset PYTHONDONTWRITEBYTECODE  # Otherwise every process would compile what it imports again.
}
