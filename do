#!/usr/bin/env bash
# Set up .venv as far as the task needs, and do it.
#   ./do demo | check ... | run ...   any jaxref command
#   ./do test [PYTEST ARGUMENTS]      the tests; those that need an absent peer are skipped
#   ./do notebooks                    open the notebooks
#   ./do setup EXTRA...               only install: dev, peers, notebooks, onnx
set -euo pipefail
root="$(cd "$(dirname "$0")" && pwd)"
venv="$root/.venv"

install() {
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    local extras stamp="$venv/.installed-$1"
    [ "$stamp" -nt "$root/pyproject.toml" ] && return
    extras="$(IFS=,; echo "$*")"
    echo "Installing into $venv ..." >&2
    "$venv/bin/python" -m pip install -q -e "$root$([ "$1" = base ] || echo "[$extras]")"
    for extra in base "$@"; do touch "$venv/.installed-$extra"; done
}

case "${1:-}" in
    setup) shift; rm -f "$venv/.installed-${1:-base}"; install "${@:-base}" ;;
    test) shift; install dev; cd "$root"; exec "$venv/bin/python" -m pytest -n auto --dist worksteal "$@" ;;
    notebooks) install notebooks; exec "$venv/bin/jupyter" lab "$root/notebooks" ;;
    *) install base; exec "$venv/bin/jaxref" "$@" ;;
esac
