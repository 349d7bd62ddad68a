#!/usr/bin/env bash
# Usage: systemd/make-wheelhouse.sh JETPACK_VERSION OUTPUT_DIRECTORY
# On a workstation, after ./bootstrap.sh: writes all that installs edge on a Jetson with no network.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
architecture=aarch64

case "$#:${1:-}" in
  2:6) python_version=3.10 glibc_minor=35 ;; # Ubuntu 22.04
  2:7) python_version=3.12 glibc_minor=39 ;; # Ubuntu 24.04
  *)
    echo "usage: $0 JETPACK_VERSION OUTPUT_DIRECTORY, where JETPACK_VERSION is 6 or 7" >&2
    exit 2
    ;;
esac
output_directory=$2
if [ -e "$output_directory" ]; then
  echo "$output_directory exists already; give a new directory" >&2
  exit 1
fi
mkdir -p "$(dirname "$output_directory")"
staging_directory=$(mktemp -d "$output_directory.XXXXXX")
trap 'rm -rf "$staging_directory"' EXIT
wheels=$staging_directory/wheels
mkdir "$wheels"

# uv resolves, because pip would evaluate environment markers for this machine.
# setuptools and wheel build pycuda on the device.
printf '%s\n' pip setuptools wheel | "$clone/.venv-uv/bin/uv" pip compile --quiet \
  - "$clone/pyproject.toml" "$clone/systemd/jetpack.txt" --extra gpio \
  --python "$clone/.venv" --python-version "$python_version" \
  --python-platform "$architecture-manylinux_2_$glibc_minor" \
  --only-binary :all: --no-binary pycuda --no-emit-package opencv-python-headless \
  --no-header --no-annotate >"$wheels/requirements.txt"
platforms=(--platform "manylinux2014_$architecture")
for minor in $(seq 17 "$glibc_minor"); do
  platforms+=(--platform "manylinux_2_${minor}_$architecture")
done
"$clone/.venv/bin/python" -m pip download --quiet --no-deps --dest "$wheels" \
  --python-version "$python_version" "${platforms[@]}" --requirement "$wheels/requirements.txt"
"$clone/.venv-uv/bin/uv" build --quiet --wheel --python "$clone/.venv" --no-create-gitignore \
  --out-dir "$wheels" "$clone"
echo "$python_version" >"$wheels/python-version"
cp "$clone"/systemd/{install.sh,edge-service,*.service} "$staging_directory"
chmod 755 "$staging_directory"
mv "$staging_directory" "$output_directory"
echo "Copy $output_directory to the Jetson, and there run: sudo bash install.sh"
