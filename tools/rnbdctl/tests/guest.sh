# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034 # variables are set for the tests
#
# For the tests in selftests/guest that run rnbdctl. Source it after all.sh.
#
#   ctl STATUS ARGUMENT...   rnbdctl must end with STATUS; sets OUTPUT
#   says GLOB...             each must occur in OUTPUT
#   map ARGUMENT...          sets DISK
#   export_loops NAME...     exports each NAME, a loop device of 8 MiB, until the
#                            case ends; SETTINGS has the server's search path
#   rule CLIENT DEVICE...    prints the tables that let CLIENT write each DEVICE
#   can_read, can_write      one block of DISK, past the page cache

PATH=$LAB_PROGRAMS:$PATH
CONFIG=/etc/rnbd/rnbd.toml
EXPORTS=/run/exports
SETTINGS=("rnbd_server.dev_search_path=$EXPORTS" rtrs_server.sess_queue_depth=16)
LINK0=10.77.0.1@10.77.0.2
LINK1=10.77.1.1@10.77.1.2

ctl() {
	local status=0
	rnbdctl "${@:2}" &>"$SCRATCH/output" || status=$?
	OUTPUT=$(<"$SCRATCH/output")
	((status == $1)) || fail "rnbdctl ${*:2}: status $status, wanted $1: ${OUTPUT:0:4000}"
}

says() {
	local glob
	for glob; do
		[[ $OUTPUT == *$glob* ]] || fail "no '$glob' in: ${OUTPUT:0:4000}"
	done
}

map() {
	ctl 0 map "$@"
	DISK=$OUTPUT
	[[ -b $DISK ]] || fail "map printed '$DISK'"
}

unmap_everything() {
	local link
	for link in "$RNBD_CTL"/devices/*; do
		unmap_if_mapped "$link"
	done
	# Otherwise the next case would load the modules again.
	wait_for 30 server_is_idle
}

export_loops() {
	local name loop
	[[ -e /sys/module/loop ]] || modprobe loop
	mkdir -p "$EXPORTS"
	for name; do
		truncate -s 8M "$SCRATCH/$name"
		loop=$(losetup --find --show "$SCRATCH/$name")
		defer losetup --detach "$loop"
		ln -sf "$loop" "$EXPORTS/$name"
	done
	defer unmap_everything
}

rule() {
	printf "[[server.allow]]\nclient = \"$1\"\ndevice = \"%s\"\naccess = \"rw\"\n" "${@:2}"
}

can_read() {
	dd if="$DISK" of=/dev/null bs=4k count=1 iflag=direct status=none
}

can_write() {
	dd if=/dev/zero of="$DISK" bs=4k count=1 oflag=direct conv=fsync status=none
}
