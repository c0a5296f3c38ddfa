# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Gives a stage a chroot of its own, $root: a copy of `system` with the checkout in it,
# or with the tree in $SOURCE.
#
#   inside SHELL-COMMAND   runs it in that checkout

system=$("$LAB_TOP/selftests/install/system")
release=$(ls "$system/root/lib/modules")
root=$WORK/root-${0##*/}
checkout=$root/root/rnbd-rust

inside() {
	in_root "$root" "cd rnbd-rust; set -x -o pipefail; $1" || {
		tail -n 50 "$root"/var/lib/dkms/rnbd-rust/*/build/make.log 2>/dev/null
		return 1
	}
}

make_root() {
	rm -rf "$root.part"
	cp -a --reflink=auto "$system/root" "$root.part"
	# The commands ask which kernel is running.
	cat >"$root.part/usr/local/bin/uname" <<-EOF
		#!/bin/sh
		[ "\$*" = -r ] || exec /usr/bin/uname "\$@"
		echo $release
	EOF
	chmod +x "$root.part/usr/local/bin/uname"
	echo 'APT::Get::Assume-Yes "true";' >"$root.part/etc/apt/apt.conf.d/lab"
	# objtool wants to know where its stack is, only to word a crash report.
	mkdir "$root.part/proc/self"
	echo '0-0 [stack]' >"$root.part/proc/self/maps"
	mv "$root.part" "$root"
}

# The host fetches the crates, since it knows its way to the registry.
copy_checkout() {
	local source=${SOURCE:-$LAB_TOP}
	mkdir -p "$checkout" "$root/root/.cargo"
	tar -c -C "$source" --exclude=./.git --exclude-from=<(sed '/^#/d; s|^/|./|; s|/$||' "$source/.gitignore") . |
		tar -x -C "$checkout" --no-same-owner
	cargo vendor --quiet --locked --manifest-path "$source/Cargo.toml" "$root/root/vendor"
	printf '[source]\ncrates-io.replace-with = "vendor"\nvendor.directory = "/root/vendor"\n' \
		>"$root/root/.cargo/config.toml"
}

[[ -d $root ]] || make_root
copy_checkout
