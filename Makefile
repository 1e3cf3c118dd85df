PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M
DEMO := --model_name_or_path $(DEMO_MODEL) --train_file examples/lighthouse.jsonl --output_dir runs/demo \
	--num_train_epochs 4 --learning_rate 3e-4 --logging_steps 4 --save_strategy no --overwrite_output_dir

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt requirements-tpu.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

demo: .venv/installed
	$(BIN)/python diagnose.py $(DEMO)
	$(BIN)/python train_single.py $(DEMO)
	$(BIN)/python generate.py --model_name_or_path runs/demo --compare $(DEMO_MODEL) \
		--prompt_file examples/prompts.txt --max_new_tokens 48

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
