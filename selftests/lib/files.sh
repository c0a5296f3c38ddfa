# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# A few synced files on a small filesystem. Source it after all.sh.
#
#   make_ext4 DEVICE
#   mount_at NAME DEVICE [OPTION...]   on $SCRATCH/NAME, until the case ends at the latest
#   files_write NAME                   writes twenty files there, and syncs each
#   files_check DEVICE                 mounts it, checks those files, and unmounts it

make_ext4() {
	mkfs.ext4 -qF -b 4096 -N 128 -E nodiscard,lazy_itable_init=0 "$1"
}

# After a case has failed, its unmount may have no path.
unmount_at_last() {
	[[ $(</proc/mounts) == *" $1 "* ]] || return 0
	end_waits
	umount "$1"
}

mount_at() {
	[[ -d $SCRATCH/$1 ]] || mkdir "$SCRATCH/$1"
	mount "${@:3}" "$2" "$SCRATCH/$1" || return
	defer unmount_at_last "$SCRATCH/$1"
}

files_write() {
	local n
	for n in {1..20}; do
		put "$SCRATCH/$1/file$n" "the text of file $n"
	done
	sync "$SCRATCH/$1"/file* "$SCRATCH/$1"
}

files_check() {
	local n whole=0
	mount_at check "$1"
	for n in {1..20}; do
		if reads "$SCRATCH/check/file$n" "the text of file $n"; then whole=$((whole + 1)); fi
	done
	umount "$SCRATCH/check"
	expect_eq "synced files that are whole" $whole 20
}
