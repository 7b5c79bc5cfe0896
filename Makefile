PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check

demo: .venv/.installed
	$(BIN)/python tools/train.py configs/demo.py

test: .venv/.dev-installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.installed
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py $(PARTS)

gpu-check: .venv/.dev-installed
	PYTHON=$(BIN)/python benchmarks/gpu_checks.sh

.venv/.installed: pyproject.toml setup.py $(wildcard startup/*.p*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	@# mmengine asks for OpenCV's desktop build, which can't load where libGL is missing.
	@$(BIN)/python -c "import cv2" 2>/dev/null || { $(BIN)/pip uninstall -y opencv-python \
		&& $(BIN)/pip install --force-reinstall --no-deps opencv-python-headless; }
	@touch $@

.venv/.dev-installed: .venv/.installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	@touch $@
