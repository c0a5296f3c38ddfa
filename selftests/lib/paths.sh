# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# For tests that lose paths. Source it after all.sh. N is a path's number.
#
#   prepare_cuts              before any I/O, in a test that uses link_mute
#   path_is N STATE           true if the client shows STATE; for wait_for
#   path_stats N              sets READS, WRITES, IN_FLIGHT and FAILED_OVER
#   took_over N COUNT         true once more than COUNT requests failed over to N
#   path_carries N            waits until both interfaces have sent 64 more packets
#   path_reconnect N          writes to `reconnect` until the path is up
#   session_set FILE VALUE    a file of the client's session
#   disk_file FILE            prints the name of a file in $DISK's rnbd directory
#   in_flight DEVICE COUNT    true if DEVICE has at least COUNT requests in flight
#   logged TEXT               true if the kernel has logged TEXT during this case
#   load_start DEVICE         fio_start with sizes that take each way of the protocol
#   nothing_left              true if there is no session and no disk
#   backing_slow NAME MIB     a backing_null that takes 10 ms, so I/O is in flight

# The shortest silence that a busy guest does not cause by itself.
QUICK_MS=$((2000 * SLOWNESS))
# shellcheck disable=SC2034 # for tests
QUICK=("heartbeat_timeout_ms=$QUICK_MS" retry_delay_ms=500)

# The first and the last netfilter hook patch the kernel's receive path. If
# another emulated CPU is running it, QEMU 7.2 may keep the temporary
# breakpoint, and the guest dies of "Oops: int3". So one hook stays for good.
prepare_cuts() {
	nft "add table inet idle;
		add chain inet idle input { type filter hook prerouting priority 0; }"
}

path_is() {
	reads "/sys/class/rtrs-client/$SESSION/paths/${PATH_NAMES[$1]}/state" "$2"
}

# shellcheck disable=SC2034 # for tests
path_stats() {
	read -r READS _ WRITES _ IN_FLIGHT FAILED_OVER \
		<"/sys/class/rtrs-client/$SESSION/paths/${PATH_NAMES[$1]}/stats/rdma"
}

took_over() {
	path_stats "$1"
	((FAILED_OVER > $2))
}

has_sent() {
	local packets
	read -r packets <"/sys/class/net/$1/statistics/tx_packets"
	((packets >= $2))
}

path_carries() {
	local link packets
	for link in "clt$1" "srv$1"; do
		read -r packets <"/sys/class/net/$link/statistics/tx_packets"
		wait_for 30 has_sent "$link" $((packets + 64))
	done
}

try_reconnect() {
	path_is "$1" connected ||
		put "/sys/class/rtrs-client/$SESSION/paths/${PATH_NAMES[$1]}/reconnect" 1 2>/dev/null
}

# The C client refuses until it has finished closing the path.
path_reconnect() {
	wait_for 90 try_reconnect "$1"
}

session_set() {
	put "/sys/class/rtrs-client/$SESSION/$1" "$2"
}

disk_file() {
	echo "/sys/block/${DISK##*/}/rnbd/$1"
}

in_flight() {
	local reading writing
	read -r reading writing <"/sys/block/${1##*/}/inflight"
	((reading + writing >= $2))
}

logged() {
	local log
	log=$(dmesg)
	[[ ${log##*selftest: } == *"$1"* ]]
}

load_start() {
	fio_start "$1" --bssplit=4k/80:16k/10:64k/10 --iodepth=16 --size=8m "${@:2}"
}

backing_slow() {
	backing_null "$1" "$2" irqmode=2 completion_nsec=10000000
}

nothing_left() {
	absent "/sys/class/rtrs-client/*" && absent "/sys/class/rtrs-server/*" && absent "/sys/block/rnbd*"
}
