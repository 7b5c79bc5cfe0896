#!/usr/bin/env bash
# Run the operator tests and a reduced demo on Windows Python, under Wine. Not part of CI.
# Requires micromamba, uv, and Debian's wine and binutils-mingw-w64-x86-64. The argument is the
# installation directory.
source "$(dirname "$0")/common.sh"

export WINEPREFIX=$install_directory/wine WINEDEBUG=-all
export KMP_AFFINITY=disabled  # Wine lacks the CPU topology API that OpenMP calls.
if [ ! -e "$install_directory/installed" ]; then
  micromamba create -y -q -p "$install_directory/python" --platform win-64 -c conda-forge python=3.13
  install_wheels x86_64-pc-windows-msvc "$install_directory/python/Lib/site-packages"
  wineboot --init
  winecfg -v win10
  touch "$install_directory/installed"
fi
# Wine's C runtime lacks functions that numpy calls, so use the one bundled with Python.
export WINEDLLOVERRIDES="ucrtbase=n,b"
# Wine 8 lacks ProcessPrng, which Rust's standard library calls, so forward it to advapi32.
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$install_directory/random.def"
x86_64-w64-mingw32-ld --shared -e 0 "$install_directory/random.def" -o "$install_directory/python/bcryptprimitives.dll"
export WINEPATH="Z:$install_directory/python;Z:$install_directory/python/Library/bin"
# Windows Python cannot start if its standard streams are Unix files, so use pipes.
python() { true | wine "$install_directory/python/python.exe" "$@" 2>&1 | cat; }
# Under Wine, any error that is raised in a backward pass crashes torch, with or without mmdeform.
run_checks "not triton and not second_derivative"
