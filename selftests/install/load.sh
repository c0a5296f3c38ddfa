# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016 # the guests expand
#
# A verifying load on the client, which has /dev/rnbd0 on /mnt.
#
#   load_start   returns once it flows
#   load_stop    it must still flow, and no request may have failed

FIO='fio --name=verify --ioengine=libaio --direct=1 --rw=randwrite --bsrange=4k-128k --iodepth=16
	--size=8m --verify=crc32c --verify_fatal=1 --verify_state_save=0'
FIO=${FIO//$'\n'/ }

# load_flows: the client's disk completes 64 more writes.
load_flows() {
	on client 'read -ra stat </sys/block/rnbd0/stat; echo $((stat[4] + 64)) >/tmp/writes'
	eventually client 'read -ra stat </sys/block/rnbd0/stat && ((stat[4] >= $(</tmp/writes)))'
}

load_start() {
	on client "rm -f /tmp/{stop,verdict}; {
		status=0
		until [[ -e /tmp/stop ]] || ((status)); do
			$FIO --size=4m --filename=/mnt/load --verify=pattern --verify_pattern=\$(printf 0x%08x \$SRANDOM) ||
				status=\$?
		done
		echo \$status >/tmp/verdict
	} </dev/null &>/tmp/load &"
	load_flows
}

load_stop() {
	load_flows
	on client 'touch /tmp/stop'
	eventually client 'test -s /tmp/verdict'
	on client 'tail -n 40 /tmp/load; grep -x 0 /tmp/verdict; rm /mnt/load; sync -f /mnt
		cd /sys/block/rnbd0/rnbd; grep -x "0 0 0" failed_requests; grep -x 0 losses'
}
