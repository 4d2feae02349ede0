# Each target does its own set-up on Debian or Ubuntu: system packages, then a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
WORDS ?= activationist

EMULATOR := qemu-user libstdc++6-arm64-cross libc6-armhf-cross
MICROCONTROLLERS := qemu-system-arm gcc-arm-none-eabi
TESTING := $(EMULATOR) $(MICROCONTROLLERS) cmake gcc g++ openssh-client openssh-server adb busybox dropbear-bin libnss-wrapper mksh toybox musl-tools
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT := $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -qq

# Installs whichever of the given system packages are missing. Set-up prints to stderr only.
install = missing=$$(for p in $(1); do dpkg-query -Wf '$${Status}' $$p 2>/dev/null | grep -q 'ok installed' || echo $$p; done); \
	[ -z "$$missing" ] || { $(APT) update && $(APT) install -y --no-install-recommends $$missing; } >&2

.PHONY: demo test test-slow test-all lint bench cycles specialists microcontrollers tuning-logs tools

demo: $(VENV)/demo.installed
	@$(call install,$(EMULATOR))
	@$(BIN)/tvm-rnn demo $(WORDS)

test: tools
	$(PYTEST) -m "not slow"

test-slow: tools
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks.host.speed
	[ -z "$$TVM_RNN_MODELS" ] || $(BIN)/python -m benchmarks.host.models
	[ -z "$$TVM_RNN_MODELS" ] || $(BIN)/python -m benchmarks.host.denoisers

cycles: tools
	$(BIN)/python -m benchmarks.arm.cycles

specialists: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks.arm.specialists

microcontrollers: tools
	$(BIN)/python -m benchmarks.arm.microcontrollers

tuning-logs: tools
	$(BIN)/python -m benchmarks.arm.shipped_logs

# The tests start an sshd of their own on loopback. A newly installed one must not also serve the network.
tools: $(VENV)/dev.installed
	@[ -e /usr/sbin/sshd ] || { $(SUDO) mkdir -p /etc/ssh && $(SUDO) touch /etc/ssh/sshd_not_to_be_run; }
	@$(call install,$(TESTING))
	@ls /usr/bin/llvm-objdump* >/dev/null 2>&1 || { $(call install,llvm); }

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(call install,python3-venv); }
	@$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	@$(BIN)/pip install --quiet --editable '.[$*]' >&2
	@touch $@
