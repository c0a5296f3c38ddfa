# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016 # the guests expand
#
# The step of `guests` that upgrades the server, while the client has vm1 on /mnt.
# There is only one build, so the modules that DKMS has signed and packed replace themselves.

# load_flows: the client's disk completes 64 more writes.
load_flows() {
	on client 'read -ra stat </sys/block/rnbd0/stat; echo $((stat[4] + 64)) >/tmp/writes'
	eventually client 'read -ra stat </sys/block/rnbd0/stat && ((stat[4] >= $(</tmp/writes)))'
}

upgrade_server() {
	on server 'rnbdctl upgrade 2>&1 | grep "the loaded modules are the installed ones"
		echo 77 >/sys/module/rtrs_server/parameters/max_sessions
		stat -c %i /sys/module/rdma_rust_base >/tmp/module'
	on client "rm -f /tmp/{stop,verdict}; {
		status=0
		until [[ -e /tmp/stop ]] || ((status)); do
			$FIO --size=4m --filename=/mnt/load --verify=pattern --verify_pattern=\$(printf 0x%08x \$SRANDOM) ||
				status=\$?
		done
		echo \$status >/tmp/verdict
	} </dev/null &>/tmp/load &"
	load_flows

	on server "$(manual upgrades "Upgrading a host" 2) --reload"
	load_flows
	on client 'touch /tmp/stop'
	eventually client 'test -s /tmp/verdict'
	on client 'tail -n 40 /tmp/load; grep -x 0 /tmp/verdict; rm /mnt/load; sync -f /mnt
		cd /sys/block/rnbd0/rnbd; grep -x "0 0 0" failed_requests; grep -x 0 losses'
	on server 'test "$(stat -c %i /sys/module/rdma_rust_base)" != "$(</tmp/module)"
		grep -x 77 /sys/module/rtrs_server/parameters/max_sessions
		grep " attached " /sys/class/rnbd-server/ctl/claims
		test ! -e /run/rnbd/upgrade.json
		udevadm settle'
}
