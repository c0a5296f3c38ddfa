# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   fio_run DEVICE OPTION...     one job: direct I/O through libaio, unless the
#                                options say otherwise; --name= starts another
#   fio_verify DEVICE OPTION...  the same; writes blocks with a checksum and their
#                                offset, reads them back and checks them
#   fio_check DEVICE OPTION...   only checks what fio_verify wrote with the same
#                                options: for the server's own device
#   fio_start DEVICE OPTION...   verified random I/O in the background on the first
#                                4 MiB, until fio_stop; returns once I/O flows
#                                on DEVICE, or for a file on $FIO_DEVICE
#   fio_stop                     ends it; fails on an I/O error or wrong data
#   io_count DEVICE              sets IO_COUNT to the reads and writes completed
#   io_flows DEVICE [SECONDS]    waits until 64 more have completed

fio_run() {
	local device=$1 job=()
	shift
	[[ $* == *--name=* ]] || job=(--name=job)
	fio --filename="$device" --allow_file_create=0 --thread --ioengine=libaio --direct=1 \
		--disk_util=0 --eta=never --verify_state_save=0 --aux-path=/var/tmp "${job[@]}" "$@"
}

fio_verify() {
	fio_run "$1" --verify=crc32c --verify_fatal=1 "${@:2}"
}

fio_check() {
	fio_verify "$1" --verify_only=1 "${@:2}"
}

io_count() {
	local stat
	read -ra stat <"/sys/block/${1##*/}/stat"
	IO_COUNT=$((stat[0] + stat[4]))
}

io_count_reaches() {
	io_count "$1"
	((IO_COUNT >= $2))
}

io_flows() {
	io_count "$1"
	wait_for "${2:-30}" io_count_reaches "$1" $((IO_COUNT + 64))
}

fio_start() {
	FIO_STOP=$SCRATCH/fio-stop-$SRANDOM
	(
		# A pattern of its own for each pass shows up a write that was lost.
		until [[ -e $FIO_STOP ]]; do
			fio_verify "$1" --rw=randwrite --bs=4k --iodepth=32 --size=4m --verify=pattern \
				--verify_pattern="$(printf '0x%08x' "$SRANDOM")%o" --output=/dev/null "${@:2}" || exit
		done
	) &
	FIO_JOB=$!
	defer touch "$FIO_STOP"
	io_flows "${FIO_DEVICE:-$1}"
}

fio_stop() {
	: >"$FIO_STOP"
	wait "$FIO_JOB"
}
