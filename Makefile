PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, each process that a test starts would compile torch and transformers anew.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist loadfile
QUICK := tests/test_imports.py tests/test_docs.py tests/config tests/runs/test_format_1.py \
	tests/privacy/test_mechanism.py tests/gradients/test_taps.py tests/methods/test_losses.py tests/data/test_records.py

.PHONY: install demo test quick lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e '.[test,lint]'
	touch $@

demo: install
	$(BIN)/dpclip demo

test: install
	$(PYTEST)

quick: install
	$(PYTEST) $(QUICK)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
