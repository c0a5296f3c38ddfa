# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016 # the guests expand
#
# The steps of `guests` that test the server's udev rule, once a disk is mounted.
#
# The client mirrors the exports "member" and "late", and has an LVM volume in a
# partition of "parted". The server's initramfs sees two of those. "late" is a
# device-mapper device that appears after the boot, for udev's md rule to find.

LATE='dmsetup create late --uuid lab-late --table "0 65536 linear /dev/disk/by-id/virtio-carrier 2048"'
BY_ID=/dev/disk/by-id

# disk_file DEVICE FILE: prints the name of a file of that disk of the client.
disk_file() {
	echo "/sys/class/rnbd-client/ctl/devices/$1@host1/rnbd/$2"
}

# ZFS is not there. null_blk gives a disk any name, and the mocks know one zvol.
identities() {
	on server 'cat >/usr/local/sbin/zvol_id <<-"EOF"
			#!/bin/sh
			[ "$1" = /dev/zd0 ] && echo tank/a+volume
		EOF
		cat >/usr/local/sbin/zfs <<-"EOF"
			#!/bin/sh
			[ "$*" = "get -Hp -o value guid tank/a volume" ] && [ $# = 6 ] && echo 18446744073709551557
		EOF
		chmod +x /usr/local/sbin/{zvol_id,zfs}
		modprobe null_blk nr_devices=1 gb=1
		mountpoint /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
		for disk in zd0 zd16; do
			mkdir /sys/kernel/config/nullb/$disk; echo 1 >/sys/kernel/config/nullb/$disk/power
		done
		udevadm settle
		test "$(ls -A /run/rnbd/identity)" = "$(</sys/block/zd0/diskseq)"
		grep -x zfs-18446744073709551557 /run/rnbd/identity/*'
	on server "$(manual install "Devices without an identity")"
	on server 'grep -x "shelf 3, bay 7" /run/rnbd/identity/$(</sys/block/nullb0/diskseq)
		for disk in zd0 zd16 nullb0; do ln -s /dev/$disk /srv/rnbd; done
		rnbdctl allow 10.0.0.1 "*" rw'
	on client 'for case in "zd0 record identity" "nullb0 record identity" "zd16 record"; do
			disk=$(rnbdctl map 10.0.0.2 ${case%% *} --session host1)
			test "$(</sys/block/${disk##*/}/rnbd/protection)" = "${case#* }"
			udevadm settle; rnbdctl unmap $disk
		done'
	on server 'rmdir /sys/kernel/config/nullb/zd{0,16}; udevadm settle; modprobe -r null_blk; udevadm settle
		test -z "$(ls -A /run/rnbd/identity)"'
}

stack_on_exports() {
	on server "$LATE; ln -s /dev/mapper/late /srv/rnbd
		for disk in member parted; do ln -s $BY_ID/virtio-\$disk /srv/rnbd/\$disk; done"
	on client 'systemctl stop /mnt
		for disk in member late parted; do rnbdctl map 10.0.0.2 $disk --session host1; done
		udevadm settle; cd /dev/disk/by-id
		mdadm --create /dev/md0 --run --assume-clean --bitmap=none --level=1 --raid-devices=2 --size=16M \
			"$PWD"/rnbd-host1:{member,late}
		echo ,64M | sfdisk --lock --label gpt rnbd-host1:parted
		# Once sfdisk has closed the disk, udev removes the partition and adds it again.
		udevadm settle; udevadm wait --timeout=60 "$PWD/rnbd-host1:parted-part1"
		vgcreate guest "$PWD/rnbd-host1:parted-part1"; lvcreate --yes --size 16M --name data guest'
	write_both
}

write_both() {
	on client "for disk in /dev/md0 /dev/guest/data; do $FIO --size=2m --filename=\$disk --end_fsync=1; done"
}

reboot_server() {
	on client 'sync /dev/md0 /dev/rnbd*'
	guest_stop server
	guest_start server
	on server "systemctl is-system-running --wait || systemctl --failed; $LATE; udevadm settle"
}

client_resumes() {
	local disk
	for disk in member late parted; do
		eventually client "grep -qx open $(disk_file $disk state)"
	done
	on client "for disk in /dev/md0 /dev/guest/data; do $FIO --size=2m --filename=\$disk --verify_only=1; done"
	write_both
	on client 'grep -F "[UU]" /proc/mdstat; if grep -vx 0 /sys/block/rnbd*/rnbd/losses; then false; fi'
}

boot_with_rule() {
	reboot_server
	on server 'cat /proc/mdstat; lsblk; journalctl --boot --identifier=rnbd --output=cat | tee /tmp/stopped
		grep "^stopped md" /tmp/stopped; grep "^stopped dm-" /tmp/stopped
		for disk in /dev/mapper/late /dev/disk/by-id/{dm-uuid-lab-late,virtio-member,virtio-parted{,-part1}}; do
			udevadm info --query=property --property=ID_FS_TYPE,SYSTEMD_READY $disk | sort |
				diff - <(printf "%s\n" ID_FS_TYPE=rnbd_export SYSTEMD_READY=0)
			test -z "$(ls /sys/class/block/$(basename "$(realpath $disk)")/holders)"
		done
		test -b /dev/disk/by-id/lvm-pv-uuid-*
		systemctl is-active /dev/disk/by-id/virtio-carrier'
	client_resumes
}

boot_without_rule() {
	local disk
	on server 'ln -s /dev/null /etc/udev/rules.d/63-rnbd-server.rules'
	reboot_server
	on server 'cat /proc/mdstat; grep -F "$(basename "$(realpath /srv/rnbd/member)")[" /proc/mdstat
		test -b /dev/guest/data'
	for disk in member parted; do
		eventually client "grep -q ^device-busy: $(disk_file $disk cause)"
	done
	on server 'mdadm --stop --scan; vgchange -an guest
		rm /etc/udev/rules.d/63-rnbd-server.rules; udevadm control --reload
		udevadm trigger --settle --action=add /sys/module/rnbd_server'
	client_resumes
}

stays_unloaded() {
	on client 'vgchange -an guest; mdadm --stop /dev/md0; udevadm settle
		for disk in member late parted; do rnbdctl unmap $disk; done
		systemctl stop rnbd'
	on server 'test -e /run/rnbd/was-loaded; modprobe -r rnbd_server; udevadm settle
		udevadm trigger --settle /dev/disk/by-id/virtio-carrier
		test ! -e /sys/module/rnbd_server
		rmdir /run/rnbd/was-loaded
		udevadm trigger --settle /dev/disk/by-id/virtio-carrier
		grep -x pending /sys/class/rnbd-server/ctl/access_control
		grep -x /srv/rnbd /sys/module/rnbd_server/parameters/dev_search_path
		test -z "$(</sys/class/rnbd-server/ctl/rules)"'
}
