#!/usr/bin/env bash
# Run every check that needs a GPU. The script downloads nothing, and continues after a failure.
# With the argument `operators`, it needs only torch, torchvision, Triton, numba, platformdirs,
# pytest and Hypothesis.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
status=0
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

run_check() {
  echo "== $1 (at $SECONDS s)"
  shift
  "$python" "$@" || status=1
}

"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "gpu_checks.sh requires a CUDA GPU")' || exit
run_check "Operator tests" -m pytest -q --confcutdir tests/ops tests/ops
run_check "Operator benchmark" benchmarks/gpu.py operators
[ "${1:-}" != operators ] || exit $status
run_check "Model benchmark" benchmarks/gpu.py models
run_check "The demo" -m mmdeform train demo --work-dir "$work/demo"
run_check "Steps of rfcn_dcn.py at 600×600: see 'time' in the log" -m mmdeform train rfcn_dcn \
  --data "$work/demo/data" --work-dir "$work/rfcn" --cfg-options model.backbone.init_cfg=None \
  train_cfg.max_epochs=1 train_dataloader.dataset.indices=100 val_dataloader.dataset.indices=10
echo "== Done in $SECONDS s, with status $status"
exit $status
