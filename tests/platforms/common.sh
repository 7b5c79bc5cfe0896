# Shared by the emulation scripts. Each defines the function `python`, then calls `run_checks`.
set -euo pipefail
mkdir -p "${1:?usage: $0 INSTALL_DIRECTORY}"
install_directory=$(realpath "$1")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# install_wheels PLATFORM TARGET_DIRECTORY [REQUIREMENT ...]. mmdeform itself runs from this checkout.
install_wheels() {
  uv pip install -q --python-version 3.13 --python-platform "$1" --target "$2" \
    --overrides <(echo 'opencv-python; sys_platform == "none"') \
    -r pyproject.toml opencv-python-headless hypothesis pytest setuptools "${@:3}"
}

# run_checks PYTEST_K_EXPRESSION
run_checks() {
  export NUMBA_CACHE_DIR=$install_directory/kernels PYTHONDONTWRITEBYTECODE=
  python -c "import platform, torch; print(platform.platform(), 'torch', torch.__version__)"
  python -m pytest -q -p no:cacheprovider --confcutdir tests/ops -k "$1" \
    tests/ops/test_{conv,pool,weighted_sum}.py
  local work_directory
  work_directory=$(mktemp -d "$install_directory/demo.XXXX")
  python -c "from pathlib import Path; from mmdeform.datasets.synthetic import write_shapes; \
write_shapes(Path('$work_directory/data'), dict(train=16, val=4))"
  python -m mmdeform train demo --data "$work_directory/data" --work-dir "$work_directory/run" \
    --epochs 1 --batch-size 4
  python -m mmdeform predict "$work_directory/run/epoch_1.pth" "$work_directory/data/val" \
    --out "$work_directory/predictions"
}
