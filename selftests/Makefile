# SPDX-License-Identifier: GPL-2.0
#
# Inside a guest: make -C selftests run_tests [TESTS=guest/data]

TESTS ?= $(wildcard guest/*)

.PHONY: all run_tests
all:

run_tests:
	@./run $(TESTS)
