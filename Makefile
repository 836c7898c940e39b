PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-sb3

demo: .venv/installed
	$(BIN)/kernelrl train CartPole-v1 -o cartpole.krl
	$(BIN)/kernelrl evaluate cartpole.krl CartPole-v1

test: .venv/installed
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-sb3: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[sb3]'
	$(BIN)/python -m pytest -q tests/test_stable_baselines.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[test]'
	touch $@
