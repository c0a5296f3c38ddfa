# SPDX-License-Identifier: GPL-2.0

KDIR ?= /lib/modules/$(shell uname -r)/build
RUSTC ?= rustc
BINDGEN ?= bindgen

ifdef KERNEL_SRC
export KERNEL_SRC
endif

.PHONY: modules clean rustdoc rust-analyzer demo test test-debug soak bench lint help

modules:
	@RUSTC='$(RUSTC)' BINDGEN='$(BINDGEN)' scripts/check-kernel '$(KDIR)'
	$(MAKE) -C '$(KDIR)' M='$(CURDIR)' modules

# Kbuild's own clean would need the kernel.
clean:
	rm -rf target Module.symvers modules.order
	find . -name .git -prune -o -type f \( -name '*.o' -o -name '*.ko' -o -name '*.mod' \
		-o -name '*.mod.c' -o -name '*.bc' -o -name '*.rmeta' -o -name '.*.cmd' -o -name '.*.d' \
		-o -name '*_exports.c' -o -name '*_generated.rs' \) -exec rm {} +

rustdoc:
	@scripts/rustdoc '$(KDIR)'

rust-analyzer:
	@scripts/rust-analyzer '$(KDIR)'

demo:
	@selftests/lab/demo

test:
	@selftests/lab/test

test-debug:
	@selftests/lab/test --kernel debug

soak:
	@selftests/soak

bench:
	@selftests/bench/run

lint:
	@selftests/host/lint

help:
	@echo 'make [KDIR=DIR]     build the modules for a built kernel (default: the running one)'
	@echo '                    ONLY="MODULE..." builds a subset; MO=DIR puts the output there'
	@echo 'make rustdoc        build the API documentation, for the kernel in KDIR'
	@echo 'make rust-analyzer  write rust-project.json, for the kernel in KDIR'
	@echo 'make clean          remove build output from the checkout'
	@echo
	@echo 'These set up a lab (packages, Linux 7.3, QEMU) on first use.'
	@echo 'KERNEL_SRC= names a Linux tarball or tree to use instead of the Debian package.'
	@echo 'make demo           map a remote disk in a guest and copy files to it'
	@echo 'make test           run the test suite'
	@echo 'make test-debug     run it on a kernel with KASAN, lockdep and kmemleak'
	@echo 'make soak           run the long randomised tests'
	@echo 'make bench          compare with the C modules and NVMe over RDMA'
	@echo 'make lint           run rustfmt, clippy, shellcheck and the source checks'
