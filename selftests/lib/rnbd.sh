# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# A pairing is CLIENT-SERVER: rust-rust, rust-c, c-rust or c-c, or rust-rust-plain
# for ours with the RTRS extensions off. LAB_PAIRINGS replaces those tested.
#
#   for_each_stack NAME COMMAND...   adds a case per pairing and always_invalidate
#                                    value; COMMAND gets those two as well
#   for_half_the_stacks 0|1 NAME COMMAND...
#                                    the same for slow cases: each pairing with one
#                                    of the two values, or with both if LAB_LONG=1
#   use_stack PAIRING Y|N [MODULE.PARAMETER=VALUE...]
#                                    loads both ends, unless they are so loaded. A Rust
#                                    server knows of no writer, and admits everybody by
#                                    a rule, unless rules=none or a value for
#                                    rnbd_server.access_control is among the settings.
#   use_client, use_server           the same arguments; one end, always afresh. The
#                                    server keeps its record of writers.
#   drop_stack                       unloads both ends
#   add_unload_case                  a last case: both ends unload, and leave no RDMA
#                                    resource. Only then can kmemleak see all leaks.
#   c_client_may_slip                false on the debug kernel, which reports two faults
#                                    of the C client: see Documentation/developers/lab.md
#   map_disk DEVICE [OPTION...]      maps over all PATHS (or the path= options) in
#                                    session $SESSION (or sessname=); sets DISK to
#                                    /dev/rnbdN, and unmaps it when the case ends
#   map_cached PAIRING DEVICE [OPTION...]
#                                    the same, with writes left in the device's cache
#   map_now DEVICE [OPTION...]       like map_disk, but leaves it mapped
#   find_mapped SESSION DEVICE       sets DISK to a disk that is mapped
#   unmap_disk DISK [normal|force]
#   end_waits                        every mapped disk fails I/O that has no path, as C's do
#   client_path N, server_path N     print a path's sysfs directory

read -ra PAIRINGS <<<"${LAB_PAIRINGS:-rust-rust rust-rust-plain rust-c c-rust}"
SESSION=lab
RNBD_CTL=/sys/class/rnbd-client/ctl
LOADED_STACK=/run/lab-stack

for_each_stack() {
	LAB_LONG=1 for_half_the_stacks 0 "$@"
}

# in_half 0|1 PAIRING Y|N: true if that stack is among those of that half.
in_half() {
	local first=N
	[[ $2 != rust-rust && $2 != c-rust ]] || first=Y
	[[ ${LAB_LONG:-} || $1$3 == "0$first" || $1 == 1 && $3 != "$first" ]]
}

for_half_the_stacks() {
	local half=$1 name=$2 pairing invalidate
	shift 2
	for pairing in "${PAIRINGS[@]}"; do
		for invalidate in Y N; do
			in_half "$half" "$pairing" "$invalidate" || continue
			add_case "$pairing $invalidate: $name" "$@" "$pairing" "$invalidate"
		done
	done
}

# stack_arguments client|server PAIRING Y|N SETTING...: sets STACK_ARGUMENTS.
stack_arguments() {
	local end=$1 client server plain setting
	IFS=- read -r client server plain <<<"$2"
	if [[ $end == client ]]; then
		STACK_ARGUMENTS=("client=$client")
	else
		STACK_ARGUMENTS=("server=$server" "rtrs_server.always_invalidate=$3")
	fi
	[[ ! $plain ]] || STACK_ARGUMENTS+=("rtrs_$end.extensions=N")
	for setting in "${@:4}"; do
		case $end:${setting%%.*} in
		client:*_client | server:*_server | server:rules=* | server:record=*) STACK_ARGUMENTS+=("$setting") ;;
		esac
	done
}

use_client() {
	: >"$LOADED_STACK"
	stack_arguments client "$@"
	selftests/lab/stack up "${STACK_ARGUMENTS[@]}"
}

use_server() {
	: >"$LOADED_STACK"
	stack_arguments server "$@"
	on_server selftests/lab/stack up "${STACK_ARGUMENTS[@]}"
}

# A session outlives its unmap for a moment, and its name is taken until then.
server_is_idle() {
	[[ -e /sys/class/rnbd-server ]] && absent '/sys/class/rtrs-server/*'
}

session_has_ended() {
	[[ ! -e /sys/class/rtrs-server/$1 ]] && absent "/sys/class/rnbd-server/ctl/devices/*/sessions/$1"
}

# server_is_fresh SETTING...: true if no case has left a session, a claim or a rule.
server_is_fresh() {
	local ctl=/sys/class/rnbd-server/ctl
	server_is_idle || return
	[[ ! -e $ctl/claims ]] || { reads $ctl/record kept && [[ ! $(<$ctl/claims) ]]; } || return
	[[ $* != *@(rules|access_control)=* ]] || return
	[[ ! -e $ctl/allow ]] || { reads $ctl/access_control on && [[ $(<$ctl/allow) == '* * rw' ]]; }
}

use_stack() {
	if reads "$LOADED_STACK" "$*" && [[ -e $RNBD_CTL ]] && absent "$RNBD_CTL/devices/*" &&
		on_server server_is_fresh "${@:3}"; then
		return
	fi
	use_client "$@"
	use_server "$@" record=empty
	put "$LOADED_STACK" "$*"
}

drop_stack() {
	: >"$LOADED_STACK"
	selftests/lab/stack down
	[[ ! ${LAB_REMOTE:-} ]] || on_server selftests/lab/stack down
}

# unloads_to COUNT: of RDMA resources in this guest.
unloads_to() {
	drop_stack
	absent '/sys/module/r[tn][rb][sd]_*' || fail "a module is still loaded"
	expect_eq "RDMA resources" "$(rdma_resources)" "$1"
	[[ ! ${LAB_REMOTE:-} ]] || on_server no_resources_left
}

add_unload_case() {
	add_case "the modules unload, and leave no RDMA resource" unloads_to "$(rdma_resources)"
}

c_client_may_slip() {
	[[ $LAB_FLAVOUR != debug ]]
}

map_now() {
	local device=$1 session=$SESSION option paths=("${PATHS[@]/#/path=}")
	shift
	for option; do
		[[ $option != path=* ]] || paths=()
		[[ $option != sessname=* ]] || session=${option#*=}
	done
	put "$RNBD_CTL/map_device" "sessname=$session $* ${paths[*]} device_path=$device" || return
	find_mapped "$session" "$device"
}

find_mapped() {
	DISK_LINK=$RNBD_CTL/devices/${2//\//!}@$1
	cd -P "$DISK_LINK" || return
	# shellcheck disable=SC2034 # for the caller
	DISK=/dev/${PWD##*/}
	cd "$LAB_TOP" || return
}

unmap_disk() {
	put "/sys/block/${1##*/}/rnbd/unmap_device" "${2:-normal}"
}

unmap_if_mapped() {
	[[ ! -e $1 ]] || put "$1/rnbd/unmap_device" force
}

map_disk() {
	map_now "$@" || return
	defer unmap_if_mapped "$DISK_LINK"
}

map_cached() {
	if [[ $1 == c-* ]]; then map_disk "${@:2}"; else map_disk "${@:2}" protect_writes=no; fi
}

end_waits() {
	local file
	for file in /sys/block/rnbd*/rnbd/no_path_timeout; do
		[[ ! -e $file ]] || put "$file" 0
	done
}

client_path() {
	echo "/sys/class/rtrs-client/$SESSION/paths/${PATH_NAMES[$1]}"
}

server_path() {
	echo "/sys/class/rtrs-server/$SESSION/paths/${PATH_NAMES[$1]}"
}
