PYTHON ?= python3
BIN := .venv/bin
# Real clips and captions for the tests and benchmarks that need them (docs/development.md).
export CAPMILL_TEST_DATA ?= $(abspath $(wildcard ../shared/data))

.PHONY: demo install test test-lowest test-highest lint bench gpu-check gpu-bench

demo: install
	$(BIN)/snakemake --cores all -- results/demo_report.html
	@echo
	@echo "Open results/demo_report.html in a browser. These toy models know only drawn shapes."
	@echo "To caption a video of your own, with a pretrained model:"
	@echo "  source .venv/bin/activate"
	@echo "  capmill caption your-video.mp4"

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
		{ echo "capmill needs Python 3.11 to 3.13. Name one, as in: make demo PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev,cluster]'
	touch $@

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests in a fresh environment, at the lower bounds of pyproject.toml or at the newest releases.
test-lowest: RESOLUTION = lowest-direct
test-highest: RESOLUTION = highest
test-lowest test-highest: install
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-$@
	$(BIN)/uv pip compile --quiet --python .venv-$@ --resolution $(RESOLUTION) pyproject.toml -o .venv-$@/pins.txt
	$(BIN)/uv pip install --compile-bytecode --python .venv-$@ --constraint .venv-$@/pins.txt --editable '.[dev,cluster]'
	.venv-$@/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakemake --lint

bench: install .venv-openvino
	$(BIN)/python -m benchmarks.run

# A baseline of the benchmarks. Optimum exports SmolVLM2 only with transformers 4.
.venv-openvino: | install
	$(BIN)/uv venv --python $(BIN)/python $@
	$(BIN)/uv pip install --python $@ optimum-intel openvino nncf transformers==4.57.6 torchvision num2words

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check

gpu-bench: install
	$(BIN)/python -m benchmarks.gpu_bench
