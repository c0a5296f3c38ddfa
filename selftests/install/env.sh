# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034 # variables are set for the commands
# What the commands of the install test share. Sourced by them.

# shellcheck source=selftests/lab/env.sh
. "$(dirname "${BASH_SOURCE[0]}")/../lab/env.sh"

SERIES=${LAB_SERIES:-${LAB_TESTED[0]}}

# The version that the present one must work with, and be upgraded from.
PREVIOUS=a37542a

# What one stage leaves for the next.
WORK=$LAB_CACHE/install-$SERIES-$(sha256sum <<<"$LAB_TOP" | cut -c -12)

# A guest would take hours to compile the modules. So the chroot packs those that DKMS has built,
# and the guest puts them where the package's postinst looks for such a tarball.
# shellcheck disable=SC2016 # the chroot expands
PACK_MODULES='. ./dkms.conf
	dkms mktarball "$PACKAGE_NAME/$PACKAGE_VERSION" --archive "$PWD/target/$PACKAGE_NAME-$PACKAGE_VERSION.dkms.tar.gz"'
OFFER_MODULES='install -D -t /usr/share/rnbd-rust-dkms target/*.dkms.tar.gz'

# in_root ROOT SHELL-COMMAND: runs it in a chroot, with nothing mounted there
# and nothing from our environment but a proxy.
in_root() {
	env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive \
		${http_proxy:+"http_proxy=$http_proxy"} chroot "$1" eatmydata bash -ec "cd; $2" </dev/null
}

# Prints a directory that holds the source of the previous version.
previous_source() {
	local tree=$LAB_CACHE/previous-$PREVIOUS/source git=(git -c "safe.directory=$LAB_TOP" -C "$LAB_TOP")
	"${git[@]}" cat-file -e "$PREVIOUS^{commit}" || lab_die "this needs a git checkout that has commit $PREVIOUS"
	[[ -d $tree ]] || {
		mkdir -p "$tree.part" && "${git[@]}" archive "$PREVIOUS" | tar -x -C "$tree.part" && mv "$tree.part" "$tree"
	} && echo "$tree"
}

debian_mirror() {
	# shellcheck disable=SC2016 # apt expands this
	apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
		lab_die "apt knows no Debian mirror"
}
