# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# For tests of the admin interface, in one guest. Source it after all.sh.
#
#   attempt FILE TEXT            writes TEXT as it is; sets OUTCOME to "ok" or to
#                                the error's text
#   refused ERROR FILE LINE      the write must fail with ERROR, such as $EINVAL
#   expect_reads FILE VALUE      FILE must hold exactly this, and a newline
#   log_forget                   empties the kernel's log
#   expect_logged PATTERN...     since then, a line must match each glob; forgets
#   uevents_watch                records uevents in $UEVENTS until the case ends
#   uevents_mark                 sets UEVENT_NUMBER to that of the latest
#   uevents_since NUMBER         prints the later ones, one a line:
#                                NUMBER SUBSYSTEM ACTION DEVPATH PROPERTY...
#   uevent_seen NUMBER REGEX     true if a later one matches; for wait_for
#   uevents_flush                waits until all so far are recorded
#   geometry_of DEVICE           prints heads, sectors and cylinders
#   partition DEVICE             makes two partitions, of 1 and 2 MiB

export LC_ALL=C

# shellcheck disable=SC2034 # for tests
readonly EACCES='Permission denied' EAGAIN='Resource temporarily unavailable' \
	EBUSY='Device or resource busy' ECONNRESET='Connection reset by peer' EEXIST='File exists' \
	EINVAL='Invalid argument' EIO='Input/output error' ENOENT='No such file or directory' \
	ENOMEM='Cannot allocate memory' ENXIO='No such device or address' \
	EOPNOTSUPP='Operation not supported' EPERM='Operation not permitted' \
	EPROTONOSUPPORT='Protocol not supported' EREMOTEIO='Remote I/O error' \
	ESTALE='Stale file handle' EUCLEAN='Structure needs cleaning' SERVER_CTL=/sys/class/rnbd-server/ctl

attempt() {
	local status=0
	if [[ $2 == *$'\n'?* ]] || ((${#2} > 1000)); then
		# The shell would make several writes of it.
		printf %s "$2" >"$SCRATCH/text"
		dd if="$SCRATCH/text" of="$1" bs=64k status=none 2>"$SCRATCH/error" || status=$?
	else
		{ printf %s "$2" >"$1" || status=$?; } 2>"$SCRATCH/error"
	fi
	OUTCOME=ok
	((status)) || return 0
	read -r OUTCOME <"$SCRATCH/error"
	OUTCOME=${OUTCOME##*: }
}

refused() {
	attempt "$2" "$3"$'\n'
	expect_eq "'${3:0:200}' to ${2##*/}" "$OUTCOME" "$1"
}

expect_reads() {
	local text=''
	IFS= read -rd '' text <"$1" || true
	expect_eq "$1" "$text" "$2"$'\n'
}

log_forget() {
	dmesg --clear
}

expect_logged() {
	local lines line pattern
	dmesg --notime --read-clear >"$SCRATCH/log"
	mapfile -t lines <"$SCRATCH/log"
	for pattern; do
		for line in "${lines[@]}"; do
			# shellcheck disable=SC2053 # a glob
			[[ $line != $pattern ]] || continue 2
		done
		fail "no '$pattern' in the log: $(<"$SCRATCH/log")"
	done
}

uevents_watch() {
	UEVENTS=$SCRATCH/uevents
	: >"$UEVENTS"
	SYSTEMD_IGNORE_CHROOT=1 udevadm monitor --kernel --property >>"$UEVENTS" &
	defer kill "$!"
	wait_for 20 grep -q '^KERNEL - ' "$UEVENTS"
}

uevents_mark() {
	read -r UEVENT_NUMBER </sys/kernel/uevent_seqnum
}

uevents_since() {
	awk -F= -v since="$1" '
		/^KERNEL/ { next }
		$1 ~ /^(SEQNUM|SUBSYSTEM|ACTION|DEVPATH)$/ { field[$1] = substr($0, length($1) + 2); next }
		$1 ~ /^(MAJOR|MINOR|DISKSEQ)$/ { rest = rest " " $1 "=N"; next }
		NF > 1 { rest = rest " " $0 }
		!NF {
			if (field["SEQNUM"] + 0 > since + 0)
				print field["SEQNUM"], field["SUBSYSTEM"], field["ACTION"], field["DEVPATH"] rest
			rest = field["SEQNUM"] = ""
		}' "$UEVENTS"
}

uevent_seen() {
	[[ $(uevents_since "$1") =~ $2 ]]
}

uevents_flush() {
	uevents_mark
	put /sys/class/mem/null/uevent change
	wait_for 20 uevent_seen "$UEVENT_NUMBER" 'mem change'
}

# 0x301 is HDIO_GETGEO.
geometry_of() {
	perl -e 'open(D, "<", shift) && ioctl(D, 0x301, $g = "\0" x 16) or die "$!\n";
		print join(" ", unpack("CCS", $g))' "$1"
}

partition() {
	local entry='\0\0\0\0\x83\0\0\0\0%b\0\0\0%b\0\0' empty
	printf -v empty '\\0%.0s' {1..32}
	# shellcheck disable=SC2059 # the format has the escapes
	printf "$entry$entry$empty\\x55\\xaa" '\x08' '\x08' '\x10' '\x10' |
		dd of="$1" bs=66 seek=446 iflag=fullblock oflag=seek_bytes conv=notrunc,fsync status=none
	blockdev --rereadpt "$1"
}
