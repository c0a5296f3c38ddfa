# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034 # variables are set for the commands
# What the commands of the install test share. Sourced by them.

# shellcheck source=selftests/lab/env.sh
. "$(dirname "${BASH_SOURCE[0]}")/../lab/env.sh"

SERIES=${LAB_SERIES:-${LAB_TESTED[0]}}

# What one stage leaves for the next.
WORK=$LAB_CACHE/install-$SERIES-$(sha256sum <<<"$LAB_TOP" | cut -c -12)

# in_root ROOT SHELL-COMMAND: runs it in a chroot, with nothing mounted there
# and nothing from our environment but a proxy.
in_root() {
	env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive \
		${http_proxy:+"http_proxy=$http_proxy"} chroot "$1" eatmydata bash -ec "cd; $2" </dev/null
}

debian_mirror() {
	# shellcheck disable=SC2016 # apt expands this
	apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
		lab_die "apt knows no Debian mirror"
}
