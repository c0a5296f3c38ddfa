# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# An ext4 under writes, and a list of the files whose fsync has succeeded.
#
#   records_start DEVICE   makes and mounts it, and starts the writer
#   records_flow           waits until three more files are synced
#   records_stop           ends the writer and unmounts; fails if a write did
#   records_abandon        the same, for a writer that may have met errors
#   records_check DEVICE   checks the filesystem, and every synced file in it
#   record_write N         writes and syncs file N

record_text() {
	printf -v RECORD '%s %012000d %s' "$1" "$1" "$1"
}

record_write() {
	record_text "$1"
	put "$SCRATCH/mnt/$1" "$RECORD" && sync "$SCRATCH/mnt/$1" && echo "$1" >>"$SCRATCH/synced"
}

records_unmount() {
	! mountpoint -q "$SCRATCH/mnt" || umount --lazy "$SCRATCH/mnt"
}

records_start() {
	mkfs.ext4 -q -b 4096 -N 8192 -E nodiscard,lazy_journal_init=1 "$1"
	mkdir "$SCRATCH/mnt"
	mount -o noinit_itable "$1" "$SCRATCH/mnt"
	defer records_unmount
	: >"$SCRATCH/synced"
	(
		for ((n = 1; ; n++)); do
			[[ ! -e $SCRATCH/records-stop ]] || exit 0
			record_write "$n" || exit
		done
	) &
	RECORDS_JOB=$!
	defer touch "$SCRATCH/records-stop"
	records_flow
}

records_reach() {
	mapfile -t SYNCED <"$SCRATCH/synced"
	((${#SYNCED[@]} >= $1))
}

records_flow() {
	records_reach 0
	wait_for 60 records_reach $((${#SYNCED[@]} + 3))
}

records_stop() {
	: >"$SCRATCH/records-stop"
	wait "$RECORDS_JOB"
	umount "$SCRATCH/mnt"
}

records_abandon() {
	: >"$SCRATCH/records-stop"
	wait "$RECORDS_JOB" || true
	umount "$SCRATCH/mnt"
}

records_check() {
	local n
	# Mounting replays the journal. Nothing is repaired.
	mount -o noinit_itable "$1" "$SCRATCH/mnt"
	records_reach 1
	for n in "${SYNCED[@]}"; do
		record_text "$n"
		reads "$SCRATCH/mnt/$n" "$RECORD" || fail "file $n was synced, and has lost data"
	done
	umount "$SCRATCH/mnt"
	e2fsck -fn "$1"
	note "all ${#SYNCED[@]} synced files are whole"
}
