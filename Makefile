PYTHON ?= python3
MINUTES ?= 20
BIN := .venv/bin

.PHONY: install demo figures lint test test-all

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[bench,dev,fasta,glyphs,harness,lora,ode,serve,tensorboard,wandb]"
	touch $@

demo: install
	$(BIN)/unmask demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-all: lint
	$(BIN)/pytest -m ""

# The figures of speed, on the best device here. DATA is the folder that docs/benchmarks.md describes.
figures: install
	for set in multi30k_de_en e2e; do \
		$(BIN)/unmask compare $(DATA)/$$set/train.jsonl.gz --valid $(DATA)/$$set/valid.jsonl --test $(DATA)/$$set/test.jsonl \
			--recipes masked,autoregressive --minutes $(MINUTES) --no-curves --out runs/$$set && \
		$(BIN)/python benchmarks/decoding.py runs/$$set $(DATA)/$$set/test.jsonl || exit; \
	done
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/rate.py $(DATA)/news/train.txt.gz
