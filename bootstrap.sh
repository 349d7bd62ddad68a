#!/usr/bin/env bash
# Usage: ./bootstrap.sh [EXTRA,...]
# Installs this clone into .venv, on the Python in .python-version. uv finds or downloads that
# Python, so `python3` may be any version.
set -euo pipefail
cd "$(dirname "$0")"

python3 -m venv --clear .venv-uv
.venv-uv/bin/pip install --quiet uv
.venv-uv/bin/uv venv --quiet --seed --allow-existing .venv
.venv-uv/bin/uv pip install --python .venv --upgrade --editable ".${1:+[$1]}"
