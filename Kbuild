# SPDX-License-Identifier: GPL-2.0
#
# Each module is one crate. ONLY="a b" builds just those and what they use.
# SAMPLES=1 adds the samples, and SELFTESTS=1 every module that tests load and
# the parameters of rdma_rust_verbs, which only they use.

# module,root directory,name that users import,modules it uses (joined by +)
#
# A module with an import name exports all its symbols. It also gets the C
# interface described by bindings/sys/<import name>.*, if there is one.
crates := \
	rdma_rust_base,bindings/base,base,- \
	rdma_rust_verbs,bindings/rdma,rdma,rdma_rust_base \
	rdma_rust_datagram,bindings/datagram,datagram,rdma_rust_base+rdma_rust_verbs \
	rdma_rust_block,bindings/block,block,rdma_rust_base \
	rtrs_rust,rtrs/common,rtrs,rdma_rust_base+rdma_rust_verbs \
	rtrs_client,rtrs/client,rtrs_client,rdma_rust_base+rdma_rust_verbs+rtrs_rust \
	rtrs_server,rtrs/server,rtrs_server,rdma_rust_base+rdma_rust_verbs+rtrs_rust \
	rnbd_client,rnbd/client,-,rdma_rust_base+rdma_rust_block+rtrs_client \
	rnbd_server,rnbd/server,-,rdma_rust_base+rdma_rust_block+rtrs_server

# NFS over RDMA needs a kernel with the NFSv4.1 client.
ifdef CONFIG_SUNRPC_BACKCHANNEL
crates += \
	rdma_rust_sunrpc,bindings/sunrpc,sunrpc,rdma_rust_base \
	rpcrdma_rust,rpcrdma,-,rdma_rust_base+rdma_rust_verbs+rdma_rust_sunrpc
endif

ifneq ($(SAMPLES)$(SELFTESTS),)
crates += rtrs_echo,samples,-,rdma_rust_base+rtrs_client+rtrs_server \
	datagram_ping,samples,-,rdma_rust_base+rdma_rust_verbs+rdma_rust_datagram
endif

ifdef SELFTESTS
rustflags-y += --cfg=selftests
crates += rtrs_tamper,selftests/modules,-,rdma_rust_base+rdma_rust_verbs+rtrs_rust \
	rtrs_poller,selftests/modules,-,rdma_rust_base+rtrs_client+rtrs_server \
	datagram_probe,selftests/modules,-,rdma_rust_base+rdma_rust_verbs+rdma_rust_datagram
endif

column = $(filter-out -,$(word $2,$(subst $(comma), ,$(filter $1$(comma)%,$(crates)))))
crate-dir = $(call column,$1,2)
crate-import = $(call column,$1,3)
crate-uses = $(subst +, ,$(call column,$1,4))
crate-needs = $(sort $(foreach m,$(call crate-uses,$1),$m $(call crate-needs,$m)))
crate-stem = $(call crate-dir,$1)/$1
crate-rmeta = $(obj)/$(call crate-dir,$1)/lib$1.rmeta
crate-sys = $(if $(wildcard $(src)/bindings/sys/$(call crate-import,$1).c),bindings/sys/$(call crate-import,$1))

known := $(foreach c,$(crates),$(firstword $(subst $(comma), ,$c)))
$(if $(filter-out $(known),$(ONLY)),$(error No such module: $(filter-out $(known),$(ONLY))))
wanted := $(filter $(foreach m,$(or $(ONLY),$(known)),$m $(call crate-needs,$m)),$(known))

# ---------------------------------------------------------------------------
# C interfaces

# Where bindings/sys/*.rs find the generated code.
export SYS_DIR := $(abspath $(obj))/bindings/sys

# libclang does not know many of gcc's options, so it gets only those that
# change what a header declares or how a type is laid out.
bindgen-from-gcc := -Wp$(comma)-MMD% -nostdinc -I% -include% -D% -U% -std=% -O% -m64 \
	-mcmodel=% -mlittle-endian -mbig-endian -fshort-wchar -funsigned-char -fms-% -fno-PIE
bindgen-target-x86 := x86_64
bindgen-target-arm64 := aarch64
bindgen-target-loongarch := loongarch64
bindgen-target-powerpc := powerpc64le
bindgen-target-riscv := riscv64
bindgen-target-s390 := s390x

ifdef CONFIG_CC_IS_CLANG
bindgen-cflags = $(filter-out $(CC_FLAGS_LTO),$(c_flags))
else
bindgen-cflags = $(filter $(bindgen-from-gcc),$(subst -include ,-include,$(c_flags))) \
	--target=$(bindgen-target-$(SRCARCH))-linux-gnu
endif

# Types that the kernel crate already has come from there, and some are embedded
# by value. bindgen's layout assertions stay on to hold the result to C's sizes
# and offsets. sed takes the prefix off the helpers' Rust names.
quiet_cmd_sys_bindgen = BINDGEN $@
      cmd_sys_bindgen = \
	$(BINDGEN) $< $(shell grep -Ev '^($(pound)|$$)' $(basename $<).params) \
		--allowlist-function 'rdma_rust_.*' --no-recursive-allowlist \
		--rust-target 1.85 --use-core --ctypes-prefix ffi --with-derive-default \
		--no-debug '.*' --no-doc-comments --formatter prettyplease -o $@ \
		-- $(bindgen-cflags) -w -fno-builtin -D__BINDGEN__ -DMODULE; \
	sed -Ei 's/pub fn (rdma_rust_(\w+))/$(pound)[link_name = "\1"] pub fn \2/' $@

$(obj)/bindings/sys/%_generated.rs: $(src)/bindings/sys/%.c $(src)/bindings/sys/%.params FORCE
	$(call if_changed_dep,sys_bindgen)

# $1: module, $2: its C interface's stem
define sys-rules
$1-y += $2.o
targets += $2_generated.rs
CFLAGS_$2.o := -Wno-missing-prototypes -Wno-missing-declarations
$(obj)/$(call crate-stem,$1).o: $(obj)/$2_generated.rs
endef

# ---------------------------------------------------------------------------
# Kernel series

# In a pattern, an errno that the kernel crate does not name would match anything.
rustflags-y += -Dnon_snake_case

# The first run asks for nothing. If that fails, so would every probe, for another reason.
quiet_cmd_series_probe = PROBE   $@
      cmd_series_probe = \
	$(rust_common_cmd) --cap-lints=allow --emit=metadata=$@.rmeta $<; \
	for probe in $$(sed -n 's/.*cfg(probe = "\(.*\)").*/\1/p' $<); do \
		if $(rust_common_cmd) --cap-lints=allow --cfg "probe=\"$$probe\"" \
			--emit=metadata=$@.rmeta $< 2>/dev/null; then echo --cfg=has_$$probe; fi; \
	done > $@; rm -f $@.rmeta $(depfile)

series-flags := bindings/series/flags_generated
targets += $(series-flags)

# A crate can use the kernel's only if it has the same sanitizers, as a module's does.
$(obj)/$(series-flags): private part-of-module := y
$(obj)/$(series-flags): $(src)/bindings/series/probes.rs $(wildcard $(objtree)/rust/libkernel.rmeta) FORCE
	+$(call if_changed,series_probe)

# ---------------------------------------------------------------------------
# Tracepoints

# The system in bindings/trace that a module defines.
trace-rtrs_client := rtrs_clt
trace-rtrs_server := rtrs_srv
trace-rnbd_server := rnbd_srv

trace-generated := bindings/sys/trace_generated.rs \
	$(if $(CONFIG_JUMP_LABEL),bindings/trace/branch_generated.rs)
targets += $(trace-generated)

$(obj)/bindings/sys/trace_generated.rs: $(addprefix $(src)/bindings/trace/all.,h params) FORCE
	$(call if_changed_dep,sys_bindgen)

# $1: module, $2: its system's stem
define trace-rules
$1-y += $2.o
CFLAGS_$2.o := -I$(src)/bindings/trace
$(obj)/$(call crate-stem,$1).o: $(addprefix $(obj)/,$(trace-generated))
endef

# ---------------------------------------------------------------------------
# Exports

# Inline and generic code is compiled into its user, where it can refer to any
# symbol of its own crate, C helpers and tracepoints included. Only what
# describes the module to the loader is left out: that is discarded after loading.
quiet_cmd_crate_exports = EXPORTS $@
      cmd_crate_exports = \
	{ echo '$(pound)include <linux/export.h>'; \
	  $(NM) -p --defined-only $(real-prereqs) | $(AWK) \
		'$$2 ~ /^[TRDB]$$/ && $$3 ~ /^(_R|rdma_rust_|__tracepoint_|rust_do_trace_)/ && \
		$$3 !~ /__module_(init|info)/ \
		{ printf "extern int %s; EXPORT_SYMBOL_GPL(%s);\n", $$3, $$3 }'; } > $@

# The generated file declares every symbol as an int, so symbol versions must
# come from the debug information of the objects that define them.
crate-symtypes = \
	$(call getexportsymbols,\1) | $(objtree)/scripts/gendwarfksyms/gendwarfksyms \
		$(if $(KBUILD_GENDWARFKSYMS_STABLE),--stable) \
		$(if $(KBUILD_SYMTYPES),--symtypes $(@:.o=.symtypes)) $1

# $1: module, $2: its crate's stem, $3: the objects whose symbols it exports
define export-rules
$1-y += $2_exports.o
targets += $2_exports.c
clean-files += $(call crate-dir,$1)/lib$1.rmeta
RUSTFLAGS_$2.o += --emit=metadata=$(call crate-rmeta,$1)
$(obj)/$2_exports.c: $3 FORCE
	$$(call if_changed,crate_exports)
$(obj)/$2_exports.o: private cmd_gensymtypes_c = $$(call crate-symtypes,$3)
endef

# ---------------------------------------------------------------------------
# Documentation, for scripts/rustdoc

# The target's name makes Kbuild give it the flags of the crate's object. As in
# the kernel's rust/Makefile, rustdoc takes all but a few of them.
quiet_cmd_crate_doc = RUSTDOC $<
      cmd_crate_doc = \
	OBJTREE=$(abspath $(objtree)) RUST_MODFILE=$(modfile) $(RUSTDOC) \
		$(filter-out --emit=% --remap-path-%,$(rust_flags)) \
		$(if $(call rustc-min-version,108800),-Cunsafe-allow-abi-mismatch=fixed-x18) \
		-Zcrate-attr=no_std -Zcrate-attr='feature($(rust_allowed_features))' \
		-Zunstable-options --enable-index-page --sysroot=/dev/null -L $(objtree)/rust \
		$(addprefix --extern ,kernel pin_init zerocopy zerocopy_derive) \
		--output '$(RUSTDOC_OUTPUT)' $<

# rustdoc links only to crates that it has documented already.
#
# $1: module, $2: its crate's stem
define doc-rules
always-y += $2.doc
$(obj)/$2.doc: $(src)/$2.rs $(obj)/$2.o \
		$(foreach m,$(call crate-uses,$1),$(obj)/$(call crate-stem,$m).doc) FORCE
	+$$(call cmd,crate_doc)
endef

# ---------------------------------------------------------------------------
# Crates

# $1: module, $2: its crate's stem
define crate-rules
obj-m += $1.o
$1-y := $2.o
RUSTFLAGS_$2.o := \
	$(foreach m,$(call crate-uses,$1),--extern $(call crate-import,$m)=$(call crate-rmeta,$m)) \
	$(foreach m,$(call crate-needs,$1),-L dependency=$(obj)/$(call crate-dir,$m))
$(obj)/$2.o: $(foreach m,$(call crate-uses,$1),$(obj)/$(call crate-stem,$m).o)
endef

$(foreach m,$(wanted), \
	$(eval $(call crate-rules,$m,$(call crate-stem,$m))) \
	$(if $(call crate-sys,$m),$(eval $(call sys-rules,$m,$(call crate-sys,$m)))) \
	$(if $(trace-$m),$(eval $(call trace-rules,$m,bindings/trace/$(trace-$m)))) \
	$(if $(and $(RUSTDOC_OUTPUT),$(call crate-import,$m)), \
		$(eval $(call doc-rules,$m,$(call crate-stem,$m)))) \
	$(if $(call crate-import,$m), \
		$(eval $(call export-rules,$m,$(call crate-stem,$m),$(addprefix $(obj)/,$($m-y))))))

RUSTFLAGS_$(call crate-stem,rdma_rust_base).o += @$(obj)/$(series-flags)
$(obj)/$(call crate-stem,rdma_rust_base).o: $(obj)/$(series-flags)
