# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Devices to export. Each is made where the server is, and removed when the case
# ends. (A case that kills the server uses /dev/vda, which `pair` provides.)
#
#   backing_null NAME MIB [ATTRIBUTE=VALUE...]
#       /dev/NAME: a null_blk that keeps its data, with any configfs attributes;
#       cache_size=MIB gives it a write cache and FUA
#   backing_dm NAME MIB [TARGET]
#       /dev/mapper/NAME over a loop device. It advertises a write cache,
#       discard and write-zeroes, and `dmsetup suspend NAME` holds its I/O.
#       TARGET is "linear @ 0" by default; @ is the loop device: "delay @ 0 50".
#   dm_clean_up NAME
#       where it runs, removes a device-mapper device that may have been exported
#   null_cut_power NAME
#       where it runs, replaces that null_blk by one with its data but not its cache
#   give_identity DISK
#       where it runs, names /dev/DISK to the server as the udev rule would
#   open_exclusively DEVICE
#       where it runs; fails with EBUSY if something holds DEVICE
#   release_claims DEVICE
#       where it runs, ends the claims that absent writers have on DEVICE. A Rust
#       server holds the device until then. The removal of the above does this.

NULLB=/sys/kernel/config/nullb

give_identity() {
	mkdir -p /run/rnbd/identity
	put "/run/rnbd/identity/$(<"/sys/block/$1/diskseq")" "$1"
}

# 0200 is O_EXCL.
open_exclusively() {
	perl -e 'sysopen(D, shift, 0200) or die "$!\n"' "$1"
}

release_claims() {
	local ctl=/sys/class/rnbd-server/ctl claims key state backing
	local -A keys=()
	[[ -e $ctl/claims ]] || return 0
	claims=$(<$ctl/claims)
	[[ $claims && -b $1 ]] || return 0
	while read -r key state backing _; do
		[[ $1 -ef /dev/$backing && ${keys[$key]:-} != attached ]] || continue
		keys[$key]=$state
	done <<<"$claims"
	for key in "${!keys[@]}"; do
		[[ ${keys[$key]} == attached ]] || put $ctl/release "$key"
	done
}

null_add() {
	local name=$1 setting
	[[ -d $NULLB ]] || modprobe null_blk nr_devices=0
	mkdir "$NULLB/$name"
	for setting in "size=$2" memory_backed=1 "${@:3}" power=1; do
		put "$NULLB/$name/${setting%%=*}" "${setting#*=}"
	done
}

null_remove() {
	rmdir "$NULLB/$1"
}

null_cut_power() {
	put "$NULLB/$1/power" 0
	put "$NULLB/$1/power" 1
}

null_clean_up() {
	release_claims "/dev/$1"
	null_remove "$1"
}

backing_null() {
	on_server null_add "$@"
	defer on_server null_clean_up "$1"
}

dm_add() {
	local name=$1 target=${3:-linear @ 0} file=/var/tmp/$1.image loop
	[[ -e /sys/module/dm_mod && -e /sys/module/loop ]] || modprobe -a dm_mod loop
	truncate -s "$2M" "$file"
	loop=$(losetup --find --show "$file")
	rm "$file"
	dmsetup create "$name" --table "0 $(($2 * 2048)) ${target//@/$loop}"
	# This takes effect when the device-mapper lets go.
	losetup --detach "$loop"
}

dm_try_remove() {
	release_claims "/dev/$(dmsetup info -c --noheadings -o blkdevname "$1")"
	dmsetup remove "$1"
}

# A session that has just ended may still have the device open.
dm_clean_up() {
	wait_for 5 dm_try_remove "$1"
}

backing_dm() {
	on_server dm_add "$@"
	defer on_server dm_clean_up "$1"
}
