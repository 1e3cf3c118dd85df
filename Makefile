PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M
DEMO := --model_name_or_path $(DEMO_MODEL) --train_file examples/lighthouse.jsonl --output_dir runs/demo \
	--num_train_epochs 4 --learning_rate 3e-4 --logging_steps 4 --save_strategy no --overwrite_output_dir

ON_TRANSFORMERS := architectures/test_architectures output/test_export architectures/test_foreign_adapters architectures/test_hub \
	kernels/test_kernels architectures/test_lora architectures/test_new_tokens architectures/test_qlora \
	layouts/test_single_against_transformers generation/test_sampling tasks/test_seq2seq kernels/test_speedups

.PHONY: install demo smoke test test-crossings test-oldest test-oldest-transformers lint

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

smoke: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m smoke

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Every pair of features, and every flag in every script. `make test` has a part of each.
test-crossings: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal --exhaustive \
		tests/layouts/test_crossings.py tests/command_line/test_own_flags.py tests/scripts/test_editing_tasks.py

# The quick tests of what leans on transformers, with its oldest release laid over the pinned stack.
# It brings an older huggingface_hub, which lacks the pytest plugin that the pinned one declares.
test-oldest-transformers: .venv/installed-dev .venv/oldest-transformers
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/.venv/oldest-transformers \
		$(BIN)/python -m pytest -p xdist.plugin -n 2 -m "not slow" $(ON_TRANSFORMERS:%=tests/%.py)

.venv/oldest-transformers: requirements-oldest.txt | .venv/installed-dev
	rm -rf $@
	$(BIN)/pip install --target $@ $$(grep '^transformers==' $<)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n 2

.venv-oldest/installed: requirements-oldest.txt pyproject.toml
	test -x .venv-oldest/bin/python || $(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -r requirements-oldest.txt -e .
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
