#!/usr/bin/env bash
# Usage: benchmarks/run.sh [--update-docs]
# Prints the speed tables of docs/figures.md, and with --update-docs writes them there. Run it on an
# idle machine, after `./bootstrap.sh dev`. The first run also installs and exports the peers.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
peers=${PEER_VENV:-$root/.venv-peer}
case "${1-}" in
  --update-docs) export BENCHMARK_PAGE=$root/docs/figures.md ;;
  "") ;;
  *) sed -n 2p "$0" >&2; exit 2 ;;
esac
unset PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS  # either would slow a contender down

# The peers get their own environment: Ultralytics is AGPL, and never a dependency of edge.
if [ ! -x "$peers/bin/yolo" ]; then
  export PATH=$root/.venv-uv/bin:$PATH
  uv venv --quiet --allow-existing --python "$root/.venv/bin/python" "$peers"
  # Ultralytics' OpenVINO export needs torch.jit.trace, which torch 2.16 lacks.
  uv pip install --quiet --compile-bytecode --python "$peers" --editable "$root" \
    torch==2.14.1 torchvision==0.29.1 ultralytics onnx onnxscript onnxslim openvino nncf
fi

status=0  # a benchmark that fails does not stop the others
PYTHONPATH=$root "$peers/bin/python" "$root/benchmarks/peer.py" || status=1
for name in features components feed; do
  "$root/.venv/bin/python" "$root/benchmarks/$name.py" || status=1
done
exit $status
