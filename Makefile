PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: serve test slow thorough lint install published

serve: install
	$(BIN)/python -m launch.serve $(ARGS)

test: install published
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

slow:
	$(MAKE) test ARGS='-m "slow and not thorough" $(ARGS)'

thorough:
	$(MAKE) test ARGS='-m thorough $(ARGS)'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

# A checkpoint of 143 MB and a classifier of 346 MB, without which some tests are skipped, or in CI fail.
published: install
	-$(BIN)/python -c 'from stages.checkpoint import Checkpoint; Checkpoint.find("google/ddpm-cifar10-32")'
	-$(BIN)/python -c 'from stages.moderation.policy import Moderation; Moderation.find("google/vit-base-patch16-224", {"tabby": 1}, False)'

# Torch goes first, so that a build which is already chosen for this machine is the one kept.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks,broker,c2pa,dev,otel,postgres,s3,sound]'
# Apart, because diffusers would import them in every process, slowly and with warnings.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(VENV)/optional torchao bitsandbytes
	touch $@
