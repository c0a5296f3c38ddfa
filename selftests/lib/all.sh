# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The test library. Each part lists its functions in its header. A test is an
# executable in selftests/guest (one guest) or selftests/pair (two), such as:
#
#	#!/bin/bash
#	# lab: --timeout 600          (optional: options for `vm` or `pair`)
#	. "$(dirname "$0")/../lib/all.sh"
#
#	round_trip() {
#		use_stack "$1" "$2"
#		backing_null disk 64
#		map_disk /dev/disk
#		fio_verify "$DISK" --rw=randwrite --bs=4k --size=1m
#	}
#
#	net_up 1
#	for_each_stack "data comes back" round_trip
#	run_cases
#
# The same functions work in one guest and in two: whatever concerns the server
# goes through on_server.

set -euo pipefail
shopt -s inherit_errexit

LAB_TOP=$(cd "${BASH_SOURCE[0]%/*}/../.." && pwd)
cd "$LAB_TOP"
if [[ ! ${LAB_MODULES:-} ]]; then
	echo "$0 loads kernel modules: run it through selftests/lab/test or selftests/lab/vm" >&2
	exit 1
fi

# shellcheck source=selftests/lib/common.sh
. selftests/lib/common.sh
# shellcheck source=selftests/lib/ktap.sh
. selftests/lib/ktap.sh
# shellcheck source=selftests/lib/net.sh
. selftests/lib/net.sh
# shellcheck source=selftests/lib/backing.sh
. selftests/lib/backing.sh
# shellcheck source=selftests/lib/rnbd.sh
. selftests/lib/rnbd.sh
# shellcheck source=selftests/lib/nfs.sh
. selftests/lib/nfs.sh
# shellcheck source=selftests/lib/nvme.sh
. selftests/lib/nvme.sh
# shellcheck source=selftests/lib/fio.sh
. selftests/lib/fio.sh
