# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034 # record.sh reads TOPIC
#
# What the admin does. The same lines run on C and on Rust.
#
# Left out, because the C modules warn or crash: one device under two names in a
# session, add_path on a session that polls, and secure erase. So is a server that
# does not answer, which takes each stack half a minute.

MAP=$RNBD_CTL/map_device
DISK0=/sys/block/rnbd0
DISK1=/sys/block/rnbd1

# map NAME LINE
map() {
	act "map $1" "$MAP" "$2"$'\n'
}

# unmap DIRECTORY [send|put]: the C client may end a session, with a uevent, only
# after its last unmap has returned.
unmap() {
	local name
	content "$1/rnbd/session"
	name=${CONTENT%$'\n'}
	"${2:-send}" "$1/rnbd/unmap_device" normal
	wait_for 30 is_used_or_gone "$name"
}

is_used_or_gone() {
	local file
	for file in /sys/block/rnbd*/rnbd/session; do
		! reads "$file" "$1" || return 0
	done
	[[ ! -e /sys/devices/virtual/rtrs-client/$1 ]]
}

# try_map NAME LINE: notes what LINE maps, and unmaps it. A "%" in LINE is a new
# session name, since the C server takes a while to free the last.
try_map() {
	local link file path
	write_file "$MAP" "${2//sessname=%/sessname=try$((++TRIES))}"$'\n'
	for link in "$RNBD_CTL"/devices/*; do
		OUTCOME+=" ${link##*/}"
		for file in access_mode nr_poll_queues; do
			content "$link/rnbd/$file"
			OUTCOME+=" ${CONTENT%$'\n'}"
		done
		for path in /sys/class/rtrs-{client,server}/*/paths/*; do
			OUTCOME+=" ${path##*/}"
		done
		unmap "$link" put
	done
	end_action "map $1" "$OUTCOME"
}

# try_options OPTIONS...: each at the end of a line that is otherwise good.
try_options() {
	local options
	for options; do
		try_map "with $options" "sessname=% path=${PATHS[0]} device_path=/dev/disk1 $options"
	done
}

try_paths() {
	local path
	for path; do
		try_map "path=$path" "sessname=% path=$path device_path=/dev/disk1"
	done
}

try_devices() {
	local device
	for device; do
		try_map "device_path=$device" "sessname=% path=${PATHS[0]} device_path=$device"
	done
}

try_settings() {
	local module=$1 settings
	for settings in "${@:2}"; do
		# shellcheck disable=SC2086 # several settings
		load "$module" $settings
		[[ ! -e /sys/module/$module ]] || unload "$module"
	done
}

# Ours admits nobody without a rule.
admit_everybody() {
	[[ -e $SERVER_CTL/allow ]] || return 0
	put "$SERVER_CTL/allow" '* * rw'
	put "$SERVER_CTL/access_control" on
}

# serve SETTING...
serve() {
	load rnbd_server "$@"
	admit_everybody
}

read_block() {
	run "read a block of $1" dd if="/dev/$1" of=/dev/null bs=4k count=1 iflag=direct status=none
}

write_block() {
	run "write a block of $1" dd if=/dev/zero of="/dev/$1" bs=4k seek=100 count=1 oflag=direct status=none
}

parameters() {
	TOPIC=parameters
	try_settings rtrs_server always_invalidate={0,maybe} max_chunk_size={8192,4096,100000,-8192,4294967296} \
		sess_queue_depth={1,0,0x20,many} 'sess_queue_depth=65535 max_chunk_size=8192' \
		'sess_queue_depth=2048 max_chunk_size=131072' 'sess_queue_depth=2049 max_chunk_size=131072'
	load rtrs_server
	try_settings rnbd_server port_nr={65535,65536,-1} 'dev_search_path=/srv/%SESSNAME%/x' dev_search_path=
}

defaults() {
	local file module
	TOPIC=defaults
	load rnbd_server
	load rtrs_client
	load rnbd_client
	snapshot loaded
	for file in /sys/module/rtrs_server/parameters/{always_invalidate,max_chunk_size,sess_queue_depth} \
		/sys/module/rnbd_server/parameters/{port_nr,dev_search_path}; do
		send "$file" 1
	done
	for module in {rnbd,rtrs}_{client,server}; do
		content "/sys/module/$module/version"
		entry "version of $module" "$CONTENT"
	done
	for file in rtrs_clt rtrs_srv rnbd_srv; do
		content "/sys/kernel/tracing/events/$file/enable"
		entry "tracepoints $file" "$CONTENT"
	done

	try_map "without a rule" "sessname=% path=${PATHS[0]} device_path=/dev/disk1"
	admit_everybody
	map "a disk with partitions" "sessname=one path=${PATHS[0]} path=${PATHS[1]} device_path=/dev/disk0"
	map "a disk with a cache" "sessname=one device_path=/dev/mapper/cached access_mode=ro"
	snapshot mapped
	run "geometry" geometry_of /dev/rnbd0
	for file in "$RNBD_CTL" "$SERVER_CTL" /sys/class/rtrs-{client,server}/one; do
		run "synthetic uevent of ${file#/sys/class/}" put "$file/uevent" change
	done
	unload rtrs_client
	unmap "$DISK1"
	unmap "$DISK0"
	snapshot unmapped

	# Sessions are quicker to make with few buffers.
	unload rnbd_server rtrs_server
	load rtrs_server sess_queue_depth=8
	serve
}

map_lines() {
	local path=path=${PATHS[0]} device=device_path=/dev/disk1 padding name
	TOPIC=lines
	try_map "an empty line" ""
	try_map "without sessname" "$path $device"
	try_map "without device_path" "sessname=% $path"
	try_map "without path" "sessname=% $device"
	try_map "in reverse order" "$device $path sessname=%"
	try_map "with spaces" "  sessname=%   $path  $device  "
	try_map "with CRLF" "sessname=% $path $device"$'\r'
	try_map "with tabs" "sessname=%"$'\t'"$path"$'\t'"$device"
	try_map "on three lines" "sessname=%"$'\n'"$path"$'\n'"$device"
	try_map "with seven paths" "sessname=% $path $path $path $path $path $path $path $device"
	try_map "with a bad path and a bad mode" "sessname=% path=tcp:1 access_mode=x $device"
	try_map "with dest_port=1234 first" "dest_port=1234 sessname=% $path $device"
	try_map "with dest_port=1235 first" "dest_port=1235 sessname=% $path $device"
	printf -v padding %4096s ''
	try_map "with an option beyond a page" "sessname=% $path $device$padding access_mode=ro"

	try_options colour=blue ro sessname= device_path= path= access_mode= ACCESS_MODE=ro \
		access_mode={ro,rw,migration,RO,r,rwx} 'access_mode=ro access_mode='{ro,rw} \
		nr_poll_queues={0,1,2,-1,0x1,3,-2,one,1x,} dest_port={1234,1235,65536,-1,http,} \
		"path=${PATHS[0]}" "path=${PATHS[1]}" no_path_timeout=5 heartbeat_timeout_ms=9000 retry_delay_ms=500 tos=8 \
		takeover=no

	for name in a.b a/b .. 'a=b,c@d:e' "$LONG_NAME" "${LONG_NAME//x/y}y" "${LONG_NAME}xx"; do
		try_map "sessname of ${#name} bytes, ${name:0:9}" "sessname=$name $path $device"
	done

	try_paths ip:10.77.0.2 ip:10.77.0.1@ip:10.77.0.2 IP:10.77.0.2 ip:10.077.0.2 ip:fd77::2 \
		ip:fd77::2,ip:FD77:0:0::2 ip:fe80::2%srv0 ip:fe80::2%nowhere ip:fd77::2%srv0 10.77.0.2 tcp:10.77.0.2 \
		tcp:1,ip:10.77.0.2 ip:10.77.0.1,10.77.0.2 ip: ip:10.77.0 ip:10.77.0.256 ip:10.77.0.2:1234 \
		,ip:10.77.0.2 'ip:10.77.0.1,' ip:10.77.0.1,ip:10.77.0.2,ip:10.77.1.2 ip:10.77.0.1,ip:fd77::2 \
		ip:10.77.9.2 ip:10.77.0.9,ip:10.77.0.2 \
		gid: gid:10.77.0.2 gid:fd77::9 gid:fd77::1,gid:fd77::2

	try_devices dev/disk1 //dev//disk1 /dev/./disk1 /dev/alias /dev/disk0p2 /dev/missing /dev/null /dev \
		/dev/disk1/ /dev/../dev/disk1 /dev/a..b
	printf -v padding '/%.0s' {1..245}
	try_map "device_path of 254 bytes" "sessname=% $path device_path=${padding}dev/disk1"
	try_map "device_path of 255 bytes" "sessname=% $path device_path=${padding}dev/disk1x"
	try_map "device_path of 256 bytes" "sessname=% $path device_path=${padding}dev/disk1xx"
}

access_modes() {
	local line="path=${PATHS[0]} device_path=/dev/disk0" first second count=0 link
	for first in ro rw migration; do
		TOPIC="beside $first"
		map "the first" "sessname=mode$((++count)) $line access_mode=$first"
		show "$SERVER_CTL"/devices/disk0/sessions/*/{read_only,access_mode,mapping_path} "$DISK0/ro"
		write_block rnbd0
		map "it again" "sessname=mode$count $line access_mode=$first"
		for second in ro rw migration migration; do
			map "$second" "sessname=mode$((++count)) $line access_mode=$second"
		done
		map "its partition" "sessname=mode$((++count)) ${line}p1"
		for link in "$RNBD_CTL"/devices/*; do
			unmap "$link"
		done
	done

	TOPIC=polling
	map "one device" "sessname=polls $line nr_poll_queues=1"
	snapshot polling
	map "a second" "sessname=polls device_path=/dev/disk1"
	unmap "$DISK0"
	map "a device that does not poll" "sessname=plain $line"
	map "a second that does" "sessname=plain device_path=/dev/disk1 nr_poll_queues=1"
	map "a second with a path that is ignored" "sessname=plain path=ip:10.77.9.2 device_path=/dev/disk1"
	unmap "$DISK0"
	unmap "$DISK1"
}

disk_files() {
	local value file user export=$SERVER_CTL/devices/disk1/sessions/disk
	TOPIC=disk
	map "it" "sessname=disk path=${PATHS[0]} device_path=/dev/disk1"
	for file in "$DISK0"/rnbd/{state,session,mapping_path,access_mode,nr_poll_queues} "$export/read_only"; do
		send "$file" 1
	done
	for value in 8192 8192 0x4000 020000 +4096 0 65536 '' -1 1k 08 '1 2' 18446744073709551616 ' 65536'; do
		send "$DISK0/rnbd/resize" "$value"
		show "$DISK0/size"
	done
	act "resize without a newline" "$DISK0/rnbd/resize" 16384
	send "$DISK0/rnbd/remap_device" 1 ' 1 ' 0 '' 11
	send "$DISK0/rnbd/unmap_device" '' 1 forced 'normal force'

	send "$export/force_close" 0 '' yes 1
	# Only our client is told.
	[[ ! -e $DISK0/rnbd/cause ]] || await_uevent 'block offline'
	snapshot force-closed
	read_block rnbd0
	send "$DISK0/rnbd/remap_device" 1
	send "$DISK0/rnbd/unmap_device" ' normal '

	map "it to be used" "sessname=used path=${PATHS[0]} device_path=/dev/disk1"
	exec {user}</dev/rnbd0
	unmap "$DISK0"
	unload rnbd_client
	send "$DISK0/rnbd/unmap_device" force
	show /sys/class/rtrs-client/used/mpath_policy
	exec {user}<&-
	wait_for 30 absent '/sys/devices/virtual/rtrs-*/used'
}

session_files() {
	local value dir=/sys/class/rtrs-client/$SESSION
	TOPIC=session
	map "it" "sessname=$SESSION path=${PATHS[0]} device_path=/dev/alias"
	for value in 0 9999 +7 010 10000 -2 0x10 ten '' 2147483648 -2147483649 $'10\r' -1; do
		send "$dir/max_reconnect_attempts" "$value"
		show "$dir/max_reconnect_attempts"
	done
	for value in 0 1 2 rr MI Ml round-robin min-latency MIN-INFLIGHT 'round-robin (RR: 0)' 3 -1 r rrr min '' \
		$'rr\r' mi; do
		send "$dir/mpath_policy" "$value"
		show "$dir/mpath_policy"
	done
	send "$dir/add_path" '' 10.77.1.2 tcp:1 ip:10.77.1 ip:10.77.9.2 "${PATHS[0]}" "${PATH_NAMES[0]}"
}

statistics() {
	local file client server
	client=$(client_path 0)/stats server=$(server_path 0)/stats
	TOPIC=statistics
	for file in "$client"/{rdma,reconnects,cpu_migration_from,cpu_migration_to,reset_all} "$server/rdma"; do
		send "$file" 0 2 '' 1
	done
	show "$client"/{rdma,reconnects,cpu_migration_from,cpu_migration_to} "$server/rdma"
	read_block rnbd0
	write_block rnbd0
	write_block rnbd0
	show {"$client","$server"}/rdma
	map "a second device" "sessname=$SESSION device_path=/dev/mapper/cached"
	send "$client/rdma" 1
	send "$server/rdma" 1
	run "flush" sync /dev/rnbd1
	run "discard" blkdiscard --force --length 64k /dev/rnbd1
	unmap "$DISK1"
	show {"$client","$server"}/rdma
	send "$client/reset_all" 1
	show "$client/rdma"
}

server_has_read() {
	local reads _
	read -r reads _ <"$(server_path 0)/stats/rdma"
	((reads >= $1))
}

path_files() {
	local file first second dir=/sys/class/rtrs-client/$SESSION deadline
	first=$(client_path 0) second=$(client_path 1)
	TOPIC=path
	for file in "$first"/{reconnect,disconnect,remove_path} "$(server_path 0)/disconnect"; do
		send "$file" 0 '' 11 yes
	done
	for file in "$first"/{state,cur_latency,hca_name} "$(server_path 0)/src_addr"; do
		send "$file" 1
	done

	TOPIC="one of two paths"
	send "$dir/add_path" "${PATH_NAMES[1]}"
	send "$second/disconnect" 1 1
	show "$second/state" "$DISK0/rnbd/state"
	read_block rnbd0
	wait_for 30 c_server_is_idle
	send "$second/reconnect" 1
	show "$second"/{state,stats/reconnects}

	TOPIC="the server disconnects"
	UNSETTLED=1 send "$(server_path 1)/disconnect" 1
	deadline=$((SECONDS + 3 * SLOWNESS))
	until reads "$second/stats/reconnects" "2 0" || ((SECONDS > deadline)); do
		read -rt 0.1 -u "$NEVER_READY" || true
	done
	show "$second/state"
	send "$second/remove_path" 1

	TOPIC="the last path"
	end_waits
	send "$first/disconnect" 1
	await_uevent 'block offline'
	snapshot disconnected
	read_block rnbd0
	send "$DISK0/rnbd/resize" 8192
	send "$DISK0/rnbd/remap_device" 1
	map "a second device" "sessname=$SESSION device_path=/dev/disk0"
	wait_for 30 c_server_is_idle
	send "$first/reconnect" 1
	await_uevent 'block online'
	show "$DISK0/rnbd/state" "$first/stats/reconnects"
	read_block rnbd0
	send "$first/stats/reconnects" 1
	show "$first/stats/reconnects"

	TOPIC="a reopen is refused"
	send "$DISK0/rnbd/resize" 8192
	send "$first/disconnect" 1
	await_uevent 'block offline'
	mv /dev/alias /dev/elsewhere
	wait_for 30 c_server_is_idle
	send "$first/reconnect" 1
	wait_for 30 server_has_read 2
	send "$DISK0/rnbd/remap_device" 1
	show "$DISK0/rnbd/state"
	mv /dev/elsewhere /dev/alias
	send "$DISK0/rnbd/remap_device" 1
	await_uevent 'block online'
	show "$DISK0"/{rnbd/state,size}

	TOPIC="no attempts"
	send "$dir/max_reconnect_attempts" 0
	send "$(server_path 0)/disconnect" 1
	await_uevent 'block offline'
	show "$first/state" "$DISK0/rnbd/state"
	send "$first/disconnect" 1

	TOPIC="no server"
	unload rnbd_server
	send "$dir/max_reconnect_attempts" -1
	send "$first/reconnect" 1
	send "$first/disconnect" 1
	send "$dir/add_path" "${PATHS[1]}"
	map "a new session" "sessname=nobody path=${PATHS[0]} device_path=/dev/disk0"
	send "$first/remove_path" 1
	snapshot pathless
	serve
	send "$dir/add_path" "${PATHS[1]}"
	await_uevent 'block online'
	read_block rnbd0
	unmap "$DISK0"
}

# These leave C and Rust in different states, so they have sessions of their own.
typed_values() {
	local dir=/sys/class/rtrs-client/$SESSION
	TOPIC=typed
	wait_for 30 c_server_is_idle
	map "it" "sessname=$SESSION path=${PATHS[0]} device_path=/dev/disk1"
	send "$(client_path 0)/stats/reset_all" $'1\r'
	send "$dir/add_path" " ${PATHS[1]}" $'ip:10.77.1.2\nip:10.77.0.2' ip:fd77::2
	send "$DISK0/rnbd/unmap_device" FORCE
	[[ ! -e $DISK0 ]] || put "$DISK0/rnbd/unmap_device" force
	wait_for 30 server_has_caught_up

	TOPIC="reconnect by hand"
	map "it" "sessname=hand path=${PATHS[0]} device_path=/dev/disk0 access_mode=ro"
	send /sys/class/rtrs-client/hand/max_reconnect_attempts 0
	send /sys/class/rtrs-client/hand/paths/*/disconnect 1
	await_uevent 'block offline'
	send /sys/class/rtrs-client/hand/paths/*/reconnect 1
	put "$DISK0/rnbd/unmap_device" force
	wait_for 30 server_has_caught_up
}

server_settings() {
	local line="path=${PATHS[0]} device_path"
	TOPIC="port and search path"
	unload rnbd_server rtrs_server
	load rtrs_server sess_queue_depth=4 max_chunk_size=16384 always_invalidate=N
	serve port_nr=4321 'dev_search_path=/dev/exports/%SESSNAME%/ignored'
	try_map "to the default port" "sessname=% $line=disk"
	try_map "of another session's disk" "dest_port=4321 sessname=% $line=disk"
	map "of its own disk" "dest_port=4321 sessname=owner $line=disk"
	send /sys/class/rtrs-client/owner/add_path "${PATHS[1]}"
	snapshot small

	TOPIC="unload"
	UNSETTLED=1 unload rnbd_server
	await_uevent 'block offline'
	unload rnbd_client
	unload rtrs_client rtrs_server
	snapshot unloaded
}

all_actions() {
	local TRIES=0
	backing_null disk0 16
	partition /dev/disk0
	backing_null disk1 32 blocksize=4096
	backing_dm cached 8
	mkdir -p /dev/exports/owner
	ln -sf /dev/disk1 /dev/alias
	ln -sf /dev/disk1 /dev/exports/owner/disk
	defer rm -r /dev/alias /dev/exports
	defer drop_stack

	parameters
	defaults
	map_lines
	access_modes
	disk_files
	session_files
	statistics
	path_files
	typed_values
	server_settings
}
