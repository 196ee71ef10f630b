PYTHON ?= python3
VENV := .venv
COMMA := ,
RUN := $(VENV)/bin/python -m

# The newest CUDA that the driver supports: empty without a driver, or with one older than CUDA 12.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *(1[2-9]|[2-9][0-9]).*/\2/p')
# CUDA 13 has dropped the cards before compute capability 7.5.
OLD_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([0-6]\.|7\.[0-4])')
CUPY := $(if $(DRIVER),$(if $(filter 12,$(DRIVER))$(OLD_CARDS),cuda12,cuda13))
# The last torch on PyPI for CUDA 12 is 2.10, which runs on compute capability 7.0 to 12.0.
TORCH := torch==$(if $(filter cuda12,$(CUPY)),2.10.0,2.13.0)

CUDA_SOURCES := $(wildcard $(addprefix kernels_cu/*/*.,cu cuh cpp h))

.PHONY: demo notebooks test lint sanitize sanitize-gpu

demo: $(VENV)/has-package
	$(RUN) cupy_losses

notebooks: $(VENV)/has-notebooks
	$(RUN) jupyterlab notebooks/1_quick_start.ipynb --ServerApp.root_dir=. $(ARGS)

test: $(VENV)/has-tools
	$(RUN) pytest --numprocesses auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/has-tools
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CUDA_SOURCES)

# Every schedule in the simulator, under AddressSanitizer and UBSan. Needs g++.
sanitize: $(VENV)/has-tools
	CXX="env -u LD_PRELOAD g++" CUPY_LOSSES_CXXFLAGS="-O0 -fsanitize=address,undefined -fno-sanitize-recover=all" \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	$(RUN) pytest --numprocesses auto --maxprocesses 8 --capture sys -k "numpy or sanitizer" \
		tests/engine/test_schedules.py tests/kernels_cu/test_sanitizers.py

# Every schedule on the GPU. Needs compute-sanitizer, from the CUDA toolkit. It leaves out cuBLAS's
# nvjet kernels, in which racecheck reports hazards of their own.
sanitize-gpu: $(VENV)/has-tools
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		--report-api-errors no --kernel-name-exclude kns=nvjet \
		$(RUN) pytest -k torch_cuda tests/engine/test_schedules.py || exit; \
	done

$(VENV)/has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --editable ".$(if $(CUPY),[$(CUPY)])"
	touch $@

$(VENV)/has-tools: $(VENV)/has-package
	$(RUN) pip install --quiet --editable ".[test,lint$(CUPY:%=$(COMMA)%)]" $(TORCH)
	$(RUN) pip install --quiet --no-deps segmentation-models-pytorch  # only its losses are used
	touch $@

$(VENV)/has-notebooks: $(VENV)/has-package
	$(RUN) pip install --quiet --editable ".[notebooks$(CUPY:%=$(COMMA)%)]" $(TORCH)
	touch $@
