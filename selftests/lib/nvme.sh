# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   nvme_up DEVICE ADDRESS   exports the server's DEVICE by NVMe over RDMA and sets
#                            DISK to it, until the case ends
#   nvme_add_namespace DEVICE   then exports a second one

NVMET=/sys/kernel/config/nvmet
NQN=nqn.2014-08.org.example:lab

# server_script LINES
server_script() {
	if [[ ${LAB_REMOTE:-} ]]; then on_server bash -ec "$1"; else eval "$1"; fi
}

find_nvme_disk() {
	local subsystem disk
	for subsystem in /sys/class/nvme/*; do
		reads "$subsystem/subsysnqn" "$NQN" || continue
		for disk in "$subsystem"/nvme*n1; do
			# With native multipath, nvme0c0n1 is the hidden path of nvme0n1.
			[[ $disk =~ (nvme[0-9]+)(c[0-9]+)?n1$ ]] || continue
			DISK=/dev/${BASH_REMATCH[1]}n1
			[[ ! -b $DISK ]] || return 0
		done
	done
	return 1
}

nvme_up() {
	local family=ipv4 subsystem=$NVMET/subsystems/$NQN port=$NVMET/ports/77
	[[ $2 != *:* ]] || family=ipv6
	server_script "modprobe nvmet_rdma
		mkdir $subsystem $subsystem/namespaces/1 $port
		echo 1 >$subsystem/attr_allow_any_host
		echo -n $1 >$subsystem/namespaces/1/device_path
		echo 1 >$subsystem/namespaces/1/enable
		echo rdma >$port/addr_trtype
		echo $family >$port/addr_adrfam
		echo $2 >$port/addr_traddr
		echo 4420 >$port/addr_trsvcid
		ln -s $subsystem $port/subsystems/"
	# Lockdep can find a cycle in Linux's target when a port is closed, so there it stays open.
	[[ ${LAB_FLAVOUR:-} == debug ]] || defer server_script "rm $port/subsystems/$NQN && rmdir $port $subsystem"
	defer server_script "rmdir $subsystem/namespaces/1"
	modprobe nvme_rdma
	put /dev/nvme-fabrics "transport=rdma,traddr=$2,trsvcid=4420,nqn=$NQN"
	defer nvme_disconnect
	wait_for 30 find_nvme_disk
}

nvme_add_namespace() {
	local namespace=$NVMET/subsystems/$NQN/namespaces/2
	server_script "mkdir $namespace
		echo -n $1 >$namespace/device_path
		echo 1 >$namespace/enable"
	defer server_script "rmdir $namespace"
}

nvme_disconnect() {
	nvme disconnect -n "$NQN" >/dev/null
}
