# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034 # variables are set for the commands
# Where the lab keeps things and which tools it uses. Sourced by its commands.

LAB_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
LAB_TOP=$(cd "$LAB_DIR/../.." && pwd)
LAB_CACHE=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rnbd-rust}
LAB_NFS_TOOLS=$LAB_CACHE/nfs-utils
LAB_QEMU=$LAB_CACHE/qemu
# The kernel series that are tested, the newest first.
LAB_TESTED=(7.3 7.2)
LAB_BINDGEN=0.71.1
LAB_LLVM=19

# What a kernel prints when something is wrong, as an extended regular expression.
LAB_FAULT_PATTERN='WARNING:|BUG:|kernel BUG|Oops|general protection|Kernel panic|rust_kernel: panicked|UBSAN:'
LAB_FAULT_PATTERN+='|INFO: task .* blocked|INFO: trying to register|rcu.*(self-)?detected.* stall|kmemleak: .*leak'
LAB_FAULT_PATTERN+='|cut here|Call Trace:|Out of memory:'

# The distribution's Rust goes first: a rustup toolchain usually lacks rust-src.
PATH=$LAB_CACHE/bindgen-$LAB_BINDGEN/bin:$LAB_QEMU/bin:/usr/bin:/usr/sbin:/sbin:$PATH
LIBCLANG_PATH=/usr/lib/llvm-$LAB_LLVM/lib
export LAB_TOP LAB_CACHE LAB_NFS_TOOLS PATH LIBCLANG_PATH

lab_say() {
	printf 'lab: %s\n' "$*" >&2
}

lab_die() {
	lab_say "$@"
	exit 1
}

# lab_best_series SERIES...: the newest that is tested, or else the first that follows those.
lab_best_series() {
	local series
	for series in "${LAB_TESTED[@]}"; do
		[[ " $* " != *" $series "* ]] || { echo "$series" && return; }
	done
	printf '%s\n' "${LAB_TESTED[0]}" "$@" | sort -V | grep -xF -A 1 "${LAB_TESTED[0]}" | sed 1d | grep .
}

# lab_make_flags FLAVOUR: the toolchain arguments of that kernel, for make.
lab_make_flags() {
	# KASAN together with Rust needs clang.
	[[ $1 != debug ]] || echo "LLVM=-$LAB_LLVM"
}

# lab_usage: prints the comment at the head of the running command.
lab_usage() {
	sed -n '4,/^$/s/^# \?//p' "$0"
}
