# SPDX-License-Identifier: GPL-2.0

KDIR ?= /lib/modules/$(shell uname -r)/build
RUSTC ?= rustc
BINDGEN ?= bindgen

ifdef KERNEL_SRC
export KERNEL_SRC
endif

.PHONY: modules clean demo test bench lint help

modules:
	@RUSTC='$(RUSTC)' BINDGEN='$(BINDGEN)' scripts/check-kernel '$(KDIR)'
	$(MAKE) -C '$(KDIR)' M='$(CURDIR)' modules

# Kbuild's own clean would need the kernel.
clean:
	rm -rf target Module.symvers modules.order
	find . -name .git -prune -o -type f \( -name '*.o' -o -name '*.ko' -o -name '*.mod' \
		-o -name '*.mod.c' -o -name '*.bc' -o -name '*.rmeta' -o -name '.*.cmd' -o -name '.*.d' \
		-o -name '*_exports.c' -o -name '*_generated.rs' \) -exec rm {} +

demo:
	@selftests/lab/demo

test:
	@selftests/lab/test

bench:
	@selftests/bench/run

lint:
	@selftests/host/lint

help:
	@echo 'make [KDIR=DIR]  build the modules for a built kernel (default: the running one)'
	@echo '                 ONLY="MODULE..." builds a subset; MO=DIR puts the output there'
	@echo 'make clean       remove build output from the checkout'
	@echo
	@echo 'These set up a lab (packages, Linux 7.3, QEMU) on first use.'
	@echo 'KERNEL_SRC= names a Linux tarball or tree to use instead of the Debian package.'
	@echo 'make demo        map a remote disk in a guest and copy files to it'
	@echo 'make test        run every test'
	@echo 'make bench       compare with the C modules and NVMe over RDMA'
	@echo 'make lint        run rustfmt, clippy, shellcheck and the source checks'
