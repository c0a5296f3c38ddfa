# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# NFS over RDMA. The C module holds both the server and a client, so the server
# needs a guest of its own.
#
#   nfs_tools_up                 puts nfs-utils into this guest's /usr/sbin
#   nfs_server_up                where it runs: serves a tmpfs, $NFS_EXPORT
#   nfsd_start                   starts its threads again, after `rpc.nfsd 0`
#   nfs_export_disk DEVICE [new] where it runs: serves the ext4 on DEVICE, $NFS_DISK;
#                                `new` makes it first
#   transport_up rust|c          loads that client transport
#   transport_down
#   nfs_mount VERSION [OPTION,...] [PATH]
#                                mounts $NFS_EXPORT or PATH of $NFS_SERVER on $NFS,
#                                until the case ends
#   transport_counts             sets XPRT[NAME] from the mount's statistics

NFS_SERVER=10.77.0.2
NFS_EXPORT=/run/export
NFS_DISK=/run/disk
NFS=/run/nfs
declare -A XPRT

nfs_tools_up() {
	mount -t overlay -o "ro,lowerdir=$LAB_NFS_TOOLS:/usr/sbin" nfs-utils /usr/sbin
}

nfs_export() {
	exportfs -i -o "rw,insecure,no_root_squash,no_subtree_check,fsid=$2" "*:$1"
}

nfs_export_disk() {
	[[ ${2:-} != new ]] || mkfs.ext4 -q -E lazy_journal_init "$1" 64M
	mkdir "$NFS_DISK"
	mount "$1" "$NFS_DISK"
	nfs_export "$NFS_DISK" 1
}

# The kernel gives it only a second to open a pipe, which it must be watching for.
tracks_clients() {
	grep -qs '^inotify' "/proc/$(pgrep -n nfsdcld)"/fdinfo/*
}

nfs_server_up() {
	nfs_tools_up
	modprobe -a nfsd rpcrdma
	mkdir -p "$NFS_EXPORT" /run/rpcbind /run/rpc_pipefs
	mount -t tmpfs export "$NFS_EXPORT"
	mount -t tmpfs state /var/lib
	mount -t nfsd nfsd /proc/fs/nfsd
	put /proc/fs/nfsd/max_block_size 1048576
	mkdir /var/lib/nfs
	: >/var/lib/nfs/etab
	printf '%s\n' root:x:0:0::/: _rpc:x:99:99::/: >/run/passwd
	mount --bind /run/passwd /etc/passwd
	rpcbind
	nfs_export "$NFS_EXPORT" 0
	rpc.mountd
	# With a record of its clients, the server waits for no others after a start.
	mount -t rpc_pipefs pipes /run/rpc_pipefs
	nfsdcld -p /run/rpc_pipefs -s /var/lib/nfs/clients
	wait_for 20 tracks_clients
	nfsd_start
	# It gives no delegation while lockd waits for locks to be reclaimed, and no test takes one.
	put /proc/fs/lockd/nlm_end_grace Y
}

nfsd_start() {
	rpc.nfsd --grace-time 10 --rdma=20049 4
}

transport_up() {
	local module
	modprobe -a rdma_cm libcryptoutils nfsv3 nfsv4
	if [[ $1 == c ]]; then
		modprobe rpcrdma
		return
	fi
	for module in rdma_rust_{base,verbs,sunrpc} rpcrdma_rust; do
		[[ -e /sys/module/$module ]] || insmod "$LAB_MODULES/$module.ko"
	done
}

# A transport outlives its unmount for a moment.
transport_down() {
	local module
	for module in rpcrdma{,_rust} rdma_rust_{sunrpc,verbs,base}; do
		[[ -e /sys/module/$module ]] || continue
		wait_for 30 reads "/sys/module/$module/refcnt" 0
		rmmod "$module"
	done
}

nfs_mount() {
	local path=/ options=vers=$1,proto=rdma,port=20049,retry=0${2:+,$2}
	[[ $1 != 3 ]] || path=${3:-$NFS_EXPORT} options+=,nolock,mountproto=tcp
	mkdir -p $NFS
	mount -t nfs -o "$options" "$NFS_SERVER:$path" $NFS
	defer umount $NFS
}

# shellcheck disable=SC2034 # for tests
transport_counts() {
	local line fields i=2 name
	while read -r line; do
		[[ $line != xprt:* ]] || read -ra fields <<<"$line"
	done <<<"$(</proc/self/mountstats)"
	for name in port binds connects connect_seconds idle_seconds sends receives bad_xids in_flight_sum \
		backlog_sum read_segments write_segments reply_segments offered returned copied_out copied_in \
		regrown failed_calls bad_replies long_calls reclaimed orphaned regions local_invalidations ring_empty; do
		XPRT[$name]=${fields[i++]}
	done
}
