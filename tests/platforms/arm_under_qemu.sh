#!/usr/bin/env bash
# Run the operator tests and a reduced demo on 64-bit Arm Linux, under emulation. Not part of CI.
# Requires uv and Debian's qemu-user and mmdebstrap. The argument is the installation directory.
source "$(dirname "$0")/common.sh"

if [ ! -e "$install_directory/installed" ]; then
  mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6 trixie \
    "$install_directory/root"
  install_wheels aarch64-manylinux_2_28 "$install_directory/root/usr/lib/python3/dist-packages"
  touch "$install_directory/installed"
fi
python() {
  qemu-aarch64 -cpu cortex-a72 -L "$install_directory/root" \
    -E "PYTHONHOME=$install_directory/root/usr" \
    "$install_directory/root/usr/bin/python3.13" "$@"
}
run_checks "not triton"
