# SPDX-License-Identifier: GPL-2.0

KDIR ?= /lib/modules/$(shell uname -r)/build
RUSTC ?= rustc
BINDGEN ?= bindgen
CARGO ?= cargo

ifdef KERNEL_SRC
export KERNEL_SRC
endif

# Sets $kdir to a tree that has the crate metadata of the kernel in KDIR.
find-kdir = scripts/check-kernel '$(KDIR)' && kdir=$$(scripts/crate-metadata '$(KDIR)')
rnbdctl := $(or $(CARGO_TARGET_DIR),target)/release/rnbdctl

# Installing builds only what is missing, since root may not have the toolchain.
unless-built = $(if $(wildcard $1),,$2)

.PHONY: modules install uninstall tools install-tools uninstall-tools deb dist clean \
	rustdoc rust-analyzer demo test test-all test-debug test-install coverage soak bench lint help
.NOTPARALLEL:

modules:
	@$(find-kdir) && $(MAKE) -C "$$kdir" M='$(CURDIR)' $(if $(MO),MO='$(abspath $(MO))') \
		RUSTC='$(RUSTC)' BINDGEN='$(BINDGEN)' modules

install: $(call unless-built,$(or $(MO),.)/modules.order,modules)
install uninstall:
	@scripts/install-modules $@ '$(KDIR)'

tools:
	$(CARGO) build --release --locked -p rnbdctl

install-tools: $(call unless-built,$(rnbdctl),tools)
	@scripts/install-tools install '$(rnbdctl)'

uninstall-tools:
	@scripts/install-tools uninstall

deb dist:
	@packaging/$@

# Kbuild's own clean would need the kernel.
clean:
	rm -rf target Module.symvers modules.order rust-project.json
	find . -name .git -prune -o -type f \( -name '*.o' -o -name '*.ko' -o -name '*.mod' \
		-o -name '*.mod.c' -o -name '*.bc' -o -name '*.rmeta' -o -name '.*.cmd' -o -name '.*.d' \
		-o -name '*_exports.c' -o -name '*_generated.rs' -o -name '*_generated' \) -exec rm {} +

rustdoc rust-analyzer:
	+@$(find-kdir) && scripts/$@ "$$kdir"

demo:
	@selftests/lab/demo

test:
	@selftests/lab/test --quick

test-all:
	@selftests/lab/test

test-debug:
	@selftests/lab/test --kernel debug

test-install:
	@selftests/install/run

coverage:
	@selftests/schedules/coverage

soak:
	@selftests/soak

bench:
	@selftests/bench/run

lint:
	@selftests/host/lint

help:
	@echo 'make [KDIR=DIR]       build the modules for a kernel (default: the running one)'
	@echo '                      ONLY="MODULE..." builds a subset; MO=DIR puts the output there'
	@echo 'make install          install them; SIGN_KEY=FILE SIGN_CERT=FILE signs them'
	@echo 'make uninstall        remove them'
	@echo 'make tools            build rnbdctl'
	@echo 'make install-tools    install it and its systemd and udev files, under PREFIX (/usr)'
	@echo 'make uninstall-tools  remove those, but not /etc/rnbd'
	@echo 'make deb              build the DKMS and tools packages, in target/dist'
	@echo 'make dist             write a tarball of the last commit, in target/dist'
	@echo 'make rustdoc          build the API documentation, in target/rustdoc'
	@echo 'make rust-analyzer    write rust-project.json'
	@echo 'make clean            remove build output from the checkout'
	@echo
	@echo 'These set up a lab (packages, Linux, QEMU) on first use.'
	@echo 'KERNEL_SRC= names a Linux tarball or tree to use instead of the Debian package.'
	@echo 'make demo             map a remote disk in a guest, and copy files to it through a power cut'
	@echo 'make test             run the test suite, but for its slowest cases'
	@echo 'make test-all         run all of it'
	@echo 'make test-debug       run that on a kernel with KASAN, lockdep and kmemleak'
	@echo "make test-install     test the packages and the manual on Debian's own kernel"
	@echo 'make coverage         say how much of the drivers the host tests execute'
	@echo 'make soak             run the long randomised tests'
	@echo 'make bench            compare with the C modules and NVMe over RDMA'
	@echo 'make lint             run rustfmt, clippy, shellcheck and the source checks'
