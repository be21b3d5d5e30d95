PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/.installed

.venv/.installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

.venv/.installed-test: .venv/.installed pyproject.toml
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[test]"
	touch $@

demo: setup
	$(BIN)/python cifar10_train.py --version=demo --dataset=shapes --num_residual_blocks=1 \
		--train_batch_size=64 --epochs=10 --report_freq=100
	$(BIN)/python cifar10_train.py eval --version=demo --output=logs_demo/report

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Tiny networks gain nothing from threads, which only spin against the other test processes.
test: lint
	TF_NUM_INTRAOP_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist worksteal
