# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034 # variables are set for the parts
#
# What the benchmark's parts share: the network, each stack brought up to a disk
# and down again, and fio's jobs.

IFS=, read -ra STACKS <<<"$LAB_BENCH_STACKS"
IFS=, read -ra CELLS <<<"$LAB_BENCH_CELLS"
# Cells on a device with a cache have its kind after their names.
SUFFIX=''
[[ $LAB_BENCH_BACKING != @(cache|loop) ]] || SUFFIX=-$LAB_BENCH_BACKING

# record FILE KEY=VALUE...: adds a line of results.
record() {
	local IFS=$'\t'
	echo "${*:2}" >>"$LAB_RESULTS/$1"
}

# bench_net_up PART PATHS
bench_net_up() {
	local link
	if [[ $LAB_BENCH_ADDRESS ]]; then
		ADDRESS=$LAB_BENCH_ADDRESS
		link="adapters $(cd /sys/class/infiniband && echo *) to $ADDRESS"
		LAB_CPU=$(sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo)
	elif [[ ${LAB_PAIR:-} ]]; then
		net_up "$2" "$LAB_BENCH_MTU"
		ADDRESS=10.77.0.2
		link="rxe over virtio between two guests, MTU $LAB_BENCH_MTU"
	else
		# With one address for both ends, rxe hands each packet straight back to
		# itself, so the IP stack's cost is in no stack's figures.
		net_up 1 "$LAB_BENCH_MTU"
		rxe_remove clt0
		ADDRESS=10.77.0.2
		link="rxe looping packets back internally, MTU $LAB_BENCH_MTU"
	fi
	[[ ${LAB_PAIR:-} && ! $LAB_BENCH_ADDRESS ]] || PATHS=("ip:$ADDRESS")
	record "setup.${1%%,*}" "part=$1" "kernel=$(uname -r)" "cpu=$LAB_CPU" "cpus=$(nproc)" "link=$link" "backing=$LAB_BENCH_BACKING"
}

# Sets BACKING to a device on the server.
backing_up() {
	if [[ $LAB_BENCH_BACKING == brd ]]; then
		on_server modprobe --first-time brd rd_nr=1 rd_size=65536
		defer on_server rmmod brd
		BACKING=/dev/ram0
		on_server dd if=/dev/urandom of="$BACKING" bs=1M count=64 oflag=direct status=none
	elif [[ $LAB_BENCH_BACKING == cache ]]; then
		backing_null bench 64 cache_size=128 irqmode=0 hw_queue_depth=512 "submit_queues=$(on_server nproc)"
		# shellcheck disable=SC2016 # for the server's shell
		on_server bash -ec 'mkdir -p /run/rnbd/identity; echo bench >"/run/rnbd/identity/$(</sys/block/bench/diskseq)"'
		BACKING=/dev/bench
	elif [[ $LAB_BENCH_BACKING == loop ]]; then
		BACKING=$(on_server bash -ec 'modprobe loop; mkfs.ext4 -qF /dev/vda; mkdir /run/bench; mount /dev/vda /run/bench
			fallocate -l 64m /run/bench/file; losetup --find --show /run/bench/file')
	else
		backing_null bench 64 memory_backed=0 irqmode=0 hw_queue_depth=512 "submit_queues=$(on_server nproc)"
		BACKING=/dev/bench
	fi
}

# stack_up STACK Y|N: sets DISK, until the calling subshell ends.
stack_up() {
	open_scope
	case $1 in
	local) DISK=$BACKING ;;
	nvme) nvme_up "$BACKING" "$ADDRESS" ;;
	rust-rust-unprotected)
		use_stack rust-rust "$2"
		map_disk "$BACKING" protect_writes=no
		;;
	*)
		use_stack "$1" "$2"
		map_disk "$BACKING"
		;;
	esac
	if [[ $1 == rust-rust && $LAB_BENCH_BACKING == @(cache|loop) ]]; then
		expect_eq writes "$(<"/sys/block/${DISK##*/}/rnbd/writes")" copied
	fi
	# With one CPU the kernel would pick a scheduler, and merging would make
	# requests out of several I/Os.
	if [[ $1 != local || ! ${LAB_REMOTE:-} ]]; then
		plain_queue "$DISK"
	fi
}

plain_queue() {
	local queue=/sys/block/${1##*/}/queue
	[[ ! -e $queue/scheduler ]] || put "$queue/scheduler" none
	[[ ! -e $queue/nomerges ]] || put "$queue/nomerges" 2
}

# add_job NAME CELL FIO-OPTION...: appends to JOBS.
add_job() {
	local kind size depth rw
	IFS=- read -r kind size depth <<<"$2"
	rw=${kind/mixed/rw}
	[[ $size == *m ]] || { [[ $size == *k ]] && ((${size%k} >= 128)); } || rw=rand$rw
	JOBS+=("--name=$1" --stonewall "--rw=$rw" "--bs=$size" "--iodepth=$depth" "${@:3}")
	[[ $kind != mixed ]] || JOBS+=(--rwmixread=70)
}

# interleave PART: calls `measure STACK Y|N ROUND`, as often as `rounds_of STACK` prints.
interleave() {
	local stack value values rounds round runs=() most=0 i
	open_scope
	bench_net_up "$1" 1
	backing_up
	defer drop_stack

	for stack in "${STACKS[@]}"; do
		rounds=$(rounds_of "$stack") values=${LAB_BENCH_INVALIDATE//,/ }
		[[ $stack == *-* ]] || values=-
		for value in $values; do
			runs+=("$stack $value $rounds")
		done
		((rounds < most)) || most=$rounds
	done

	for ((round = 0; round < most; round++)); do
		echo "bench: $1, round $((round + 1)) of $most" >&2
		for i in "${!runs[@]}"; do
			# Each round starts one further on, and a stack with fewer rounds has
			# them spread evenly.
			read -r stack value rounds <<<"${runs[(i + round) % ${#runs[@]}]}"
			((round * rounds % most >= rounds)) || (measure "$stack" "$value" "$round")
		done
	done
}
