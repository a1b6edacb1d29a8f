# Sourced by the other scripts. `use_environment [EXTRAS]` moves to the repository's root, installs
# the project into its own environment if that has not been done, and puts it on the PATH.
#
# MOE_JAX_VENV names the environment (default .venv), and PYTHON the interpreter to make it with.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
  for candidate in ${PYTHON:-python3.14 python3}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "moe-jax needs Python 3.14. Set PYTHON to its path." >&2
  return 1
}

use_environment() {
  local extras="${1:-}" venv="${MOE_JAX_VENV:-.venv}" python
  local installed="$venv/installed-${extras:-core}.cfg"
  if [ ! -x "$venv/bin/pip" ]; then
    python="$(find_python)"
    "$python" -m venv "$venv"
  fi
  if ! cmp -s setup.cfg "$installed"; then
    echo "Installing moe-jax${extras:+[$extras]} into $venv. This is done once and takes about a minute." >&2
    "$venv/bin/pip" install --quiet --no-compile --editable ".${extras:+[$extras]}" >&2
    cp setup.cfg "$installed"
  fi
  PATH="$(cd "$venv/bin" && pwd):$PATH"
}
