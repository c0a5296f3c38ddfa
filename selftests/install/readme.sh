# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016 # the guests expand
#
# The steps of `guests` that begin with the README's five commands, on hosts that have just been
# installed. In the move of a QEMU guest, the client stands for both hv1 and hv2.

# carry_key HOST: from the server to the client, as scp would, and past the log.
carry_key() {
	on server "test \"\$(stat -c %a $1.key)\" = 600; cp $1.key /run/lab/"
	mv "$GUESTS/server/share/$1.key" "$GUESTS/client/share/"
	on client "install -m 600 /run/lab/$1.key .; rm /run/lab/$1.key"
}

follow_readme() {
	# The commands must enable the unit themselves.
	on_both 'systemctl disable rnbd; test ! -e /sys/module/rnbd_client; test ! -e /sys/module/rnbd_server
		test ! -e /etc/modprobe.d/rnbd.conf'
	on client 'sed -i /rnbd-host1/d /etc/fstab; systemctl daemon-reload'
	on server 'vgcreate vg0 /dev/disk/by-id/virtio-pool
		for name in vm1 vm2; do lvcreate --yes --size 32M --name $name vg0; done'
	on server "$(readme server)"
	carry_key hv1
	on client "$(readme client)"
	loaded server rnbd-rust
	loaded client rnbd-rust
	on_both 'systemctl is-enabled rnbd'
	on client 'test -b /dev/rnbd0; rnbdctl discover 10.0.0.2 --key hv1.key | grep "^vm1 .* rw  *1$"'
	eventually client 'systemctl --quiet is-active rnbd'
}

has_serial() {
	on client 'udevadm settle; serial=$(</sys/block/rnbd0/rnbd/serial); [[ $serial =~ ^[0-9a-f]{32}$ ]]
		udevadm wait --timeout=60 /dev/disk/by-id/rnbd-$serial
		test /dev/disk/by-id/rnbd-$serial -ef /dev/rnbd0
		test "$(lsblk -dno SERIAL /dev/rnbd0)" = "$serial"'
}

aligned_volume() {
	on client 'lvmconfig --type diff | { ! grep types; }
		pvcreate /dev/rnbd0
		(($(pvs --noheadings --nosuffix --units b -o pe_start /dev/rnbd0) == 1 << 20))
		pvremove /dev/rnbd0; udevadm settle'
}

grows() {
	on client 'udevadm monitor --kernel --property </dev/null &>/tmp/uevents & echo $! >/tmp/monitor'
	eventually client 'grep -q "^KERNEL - " /tmp/uevents'
	on client 'grep -x 65536 /sys/block/rnbd0/size'
	on server "$(manual exports Growth)"
	on client 'set +x; SECONDS=0
		until grep -qx RESIZE=1 /tmp/uevents; do ((SECONDS <= 10)); sleep 0.2; done; set -x
		kill "$(</tmp/monitor)"
		grep -x DEVNAME=/dev/rnbd0 /tmp/uevents; grep -x 131072 /sys/block/rnbd0/size'
}

# The manual's limit makes its reads last 10 s.
is_limited() {
	on client 'SECONDS=0; dd if=/dev/rnbd0 of=/dev/null bs=4k count=200 iflag=direct; ((SECONDS < 8))'
	on client "SECONDS=0; $(manual guests "Limiting a disk"); ((SECONDS >= 9))
		rmdir /sys/fs/cgroup/tenant1"
}

outlasts_reboots() {
	on client "$(manual quick-start "Mount it at boot")"
	on client 'cp rnbd_client.ko /mnt; sync -f /mnt; mv hv1.key hv1.away'
	guest_stop server
	guest_start server
	on server 'systemctl is-system-running --wait || systemctl --failed; systemctl is-active rnbd'
	eventually client 'grep -qx running /sys/block/rnbd0/rnbd/io'
	on client 'echo after the server >/mnt/late; sync -f /mnt; grep -x 0 /sys/block/rnbd0/rnbd/losses'

	guest_stop client
	guest_start client
	on client 'systemctl is-system-running --wait || systemctl --failed; systemctl is-active rnbd'
	eventually client 'systemctl --quiet is-active /mnt'
	on client 'cmp rnbd_client.ko /mnt/rnbd_client.ko; grep "after the server" /mnt/late
		mv hv1.away hv1.key
		grep proof /sys/class/rtrs-client/*/paths/*/extensions'
	on_both 'rnbdctl doctor; rnbdctl apply --dry-run 2>&1 | { ! grep .; }'
	on_both 'journalctl --output=cat | { ! grep -Ff <(cut -d : -f 3 hv1.key); }'
}

# tell HOST COMMAND: prints a shell command that gives COMMAND to that QEMU's monitor.
tell() {
	echo "echo '$2' | socat -t 5 - UNIX-CONNECT:/run/vm2-$1.monitor 2>&1"
}

# await_answer HOST COMMAND WORDS
await_answer() {
	eventually client "[[ \$($(tell "$1" "$2")) == *'$3'* ]]"
}

# guest_writes HOST BLOCK LETTER: through QEMU's disk, and so to the server's volume.
guest_writes() {
	on client "$(tell "$1" "qemu-io disk \"write -P $(printf %d "'$3") $(($2 * 4096)) 4096\"")"
	eventually server "[[ \$(dd if=/dev/vg0/vm2 bs=4k skip=$2 count=1 iflag=direct status=none |
		tr -cd $3 | wc -c) == 4096 ]]"
}

moves_guest() {
	on server "$(manual guests "Handing a disk to QEMU")"
	carry_key hv2
	on client 'ip address add 10.0.0.3/32 dev lo'
	on client "$(manual guests "Handing a disk to QEMU" 2)"
	await_answer hv1 "info status" "status: running"
	guest_writes hv1 1 A

	on client "$(manual guests "Moving a running guest")"
	await_answer hv2 "info status" inmigrate
	on client 'cd /sys/class/rnbd-client/ctl/devices; grep . vm2@hv1/rnbd/serial; cmp vm2@hv{1,2}/rnbd/serial'
	guest_writes hv1 2 B
	on client "$(manual guests "Moving a running guest" 2)"
	await_answer hv1 "info migrate" completed
	await_answer hv2 "info status" "status: running"
	on client "$(manual guests "Moving a running guest" 3)"
	on client "$(manual guests "Moving a running guest" 4)"
	guest_writes hv2 3 C
	on client 'grep -x rw /sys/class/rnbd-client/ctl/devices/vm2@hv2/rnbd/access_mode'
	on server 'rnbdctl list | grep -F "held by hv2.hv2  rw  attached"
		rnbdctl list | { ! grep -F "held by hv1.hv1"; }'
	on client 'systemctl stop vm2-hv2; rnbdctl unmap vm2'
}

unmap_forgets() {
	on client 'systemctl stop /mnt; sed -i /rnbd-/d /etc/fstab; systemctl daemon-reload
		udevadm settle; rnbdctl unmap vm1
		if grep "^\[\[session" /etc/rnbd/rnbd.toml; then false; fi
		test -z "$(ls -A /etc/rnbd/keys)"'
}
