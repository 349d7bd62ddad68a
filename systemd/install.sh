#!/usr/bin/env bash
# Installs or upgrades edge as a service. An existing config is not changed.
# Run it from a clone, or with no network from a directory that make-wheelhouse.sh wrote.
# With DESTDIR set, it installs the files below that directory, and changes no user or service.
set -euo pipefail
umask 022
source_directory=$(cd "$(dirname "$0")" && pwd)
clone=$(dirname "$source_directory")
wheels=$source_directory/wheels
root=${DESTDIR:-}
venv=$root/opt/edge
config=$root/etc/edge/sprayer.toml

fail() {
  echo "install.sh: $1" >&2
  exit 1
}

run_pip() { "$venv/bin/python" -m pip --quiet "$@"; }

# JetPack's TensorRT and OpenCV work only with the system's Python, so the venv sees its packages.
install_from_wheelhouse() {
  local expected actual
  expected=$(cat "$wheels/python-version")
  actual=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  [ "$actual" = "$expected" ] ||
    fail "this wheelhouse is for Python $expected, but python3 is $actual; make one for this JetPack"
  local offline=(--no-index --find-links "$wheels" --no-deps)
  # pip runs from its own wheel, since ensurepip is in a package that JetPack may lack.
  python3 -m venv --system-site-packages --without-pip "$venv"
  "$venv/bin/python" "$(echo "$wheels"/pip-*.whl)/pip" --quiet install "${offline[@]}" \
    --force-reinstall pip
  run_pip install "${offline[@]}" --requirement "$wheels/requirements.txt"
  run_pip install "${offline[@]}" --force-reinstall edge-sprayer
}

install_on_jetson() {
  python3 -m venv --system-site-packages "$venv"
  # Ubuntu 22.04's pip lets the system's old `packaging` into isolated builds, which then fail.
  run_pip install --upgrade pip
  run_pip install --requirement "$source_directory/jetpack.txt" "${clone}[gpio]"
  # A rebuilt kernel's release may lack "tegra", by which pyproject.toml leaves PyPI's OpenCV out.
  run_pip --quiet uninstall --yes opencv-python-headless
}

install_elsewhere() {
  python3 -m venv --clear "$venv-tools/uv"
  "$venv-tools/uv/bin/pip" install --quiet uv
  # The service cannot read home directories, so its Python must be outside them.
  PATH=/usr/local/bin:/usr/bin UV_PYTHON_INSTALL_DIR=$venv-tools/python "$venv-tools/uv/bin/uv" \
    venv --quiet --seed --allow-existing --python "$(cat "$clone/.python-version")" "$venv"
  run_pip install "${clone}[gpio]"
}

[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "run it as root: sudo $0"
if [ -d "$wheels" ] || [ -e "$root/etc/nv_tegra_release" ]; then
  python3 -c 'import tensorrt' ||
    fail "python3 cannot import TensorRT; run: sudo apt install nvidia-jetpack"
  [ -e "$root/usr/local/cuda/include/curand.h" ] ||
    fail "pycuda's build needs CUDA's headers; run: sudo apt install nvidia-jetpack"
  export PATH=$PATH:/usr/local/cuda/bin # pycuda's build finds CUDA through nvcc
  if [ -d "$wheels" ]; then install_from_wheelhouse; else install_on_jetson; fi
  "$venv/bin/python" -c 'import cv2, pycuda.driver, tensorrt' ||
    fail "JetPack's OpenCV or TensorRT, or pycuda, does not import in $venv"
else
  install_elsewhere
fi

install -D -m 644 -t "$root/etc/systemd/system" "$source_directory"/*.service
install -D -m 755 -t "$root/usr/local/bin" "$source_directory/edge-service"
ln -sf "$venv/bin/edge" "$root/usr/local/bin/edge"
install -d -m 750 "$root/etc/edge"
if [ ! -e "$config" ]; then
  "$venv/bin/edge" init "$config" >/dev/null
  sed -i 's|^log_dir = "logs" *|log_dir = "/var/lib/edge/logs"  |' "$config"
  chmod 640 "$config"
fi
[ -z "$root" ] || exit 0

id edge >/dev/null 2>&1 || useradd --system --home-dir /var/lib/edge --shell /usr/sbin/nologin edge
for group in video render dialout gpio; do
  if getent group "$group" >/dev/null; then usermod --append --groups "$group" edge; fi
done
chgrp -R edge /etc/edge
install -d -o edge -g edge /var/lib/edge /var/cache/edge
systemctl daemon-reload
systemctl enable edge
systemctl try-restart edge
echo "Fill in $config, then run:"
echo "  sudo edge-service doctor --config $config"
echo "  sudo systemctl start edge"
