# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016 # the guests expand
#
# Two Debian guests, "client" (10.0.0.1) and "server" (10.0.0.2), joined by a
# Unix socket and with no route out. Each keeps its disks from boot to boot.
#
#   guests_create SYSTEM      from that directory of `system`
#   guest_start NAME          powers it on, unless it is
#   guest_stop NAME           an orderly power-off
#   on NAME SHELL-COMMAND     as root, under `set -e`; waits for the guest to boot
#   on_both SHELL-COMMAND [THE-SERVER'S]   at the same time
#   eventually NAME SHELL-CONDITION        waits until that holds
#   guests_prepare            unpacks what `build` has left, into ~/rnbd-rust of each
#   no_faults                 fails if either kernel has reported one
#
# $GUESTS/NAME/console is its console, and $GUESTS/NAME/share its /run/lab.
# Its spare disks are /dev/disk/by-id/virtio-NAME, for each NAME in GUEST_DISKS.

GUESTS=$WORK/guests
GUEST_TIMEOUT=600
GUEST_DISKS=(spare member parted carrier pool)
GUEST_OPTIONS=(
	root=/dev/vda ro console=ttyS0 loglevel=5 oops=panic no_timer_check systemd.firstboot=off systemd.log_color=off
	# While the other guest boots, QEMU keeps packets where a wire would drop them, and
	# rxe warns if they pin a queue pair for 50 s. With this they let go of it when sent.
	virtio_net.napi_tx=0
	# On a busy host, an emulated udev can need more than 90 s to reach the network card.
	systemd.default_device_timeout_sec=300
	# These save time under emulation.
	fsck.mode=skip mitigations=off norandmaps tsc=reliable cryptomgr.notests systemd.condition_needs_update=0
	systemd.show_status=error
	systemd.mask={dev-{hugepages,mqueue},sys-kernel-{config,debug,tracing},sys-fs-fuse-connections}.mount
	systemd.mask={e2scrub_reap,modprobe@{configfs,drm,efi_pstore,fuse}}.service
	systemd.mask=systemd-{network-generator,random-seed,udev-load-credentials}.service
)

guests_create() {
	local name disk
	[[ -s $WORK/built ]] || lab_die "run the build stage first"
	GUEST_SYSTEM=$1
	# A socket's path must be short.
	GUEST_SOCKETS=$(mktemp -d /tmp/lab-install.XXXXXX)
	trap guests_destroy EXIT
	rm -rf "$GUESTS"
	for name in client server; do
		mkdir -p "$GUESTS/$name/share/jobs"
		# Looking for a job less often leaves an emulated guest more time for it.
		# These guests have an /etc/rnbd of their own.
		sed 's/^pause=.*/pause=0.25/; \|mount .* /etc/rnbd|d' "$LAB_DIR/peer" >"$GUESTS/$name/share/peer"
		ln "$WORK/built" "$GUESTS/$name/share"
		qemu-img create -q -f qcow2 -F raw -b "$1/disk.img" "$GUESTS/$name/root.qcow2"
		for disk in "${GUEST_DISKS[@]}"; do
			truncate -s 256M "$GUESTS/$name/$disk.img"
		done
	done
}

guests_destroy() {
	local file
	for file in "$GUESTS"/*/pid; do
		[[ ! -s $file ]] || kill "$(<"$file")" || true
	done
	wait
	rm -rf "$GUEST_SOCKETS"
}

guest_start() {
	local guest=$GUESTS/$1 id=1 other=server cpu=(-cpu Westmere) verdict disk disks=()
	[[ $1 == client ]] || id=2 other=client
	# `vm` has tried KVM, if it has run since the host booted.
	verdict=$LAB_CACHE/kvm-$(</proc/sys/kernel/random/boot_id)
	if [[ ${LAB_KVM:-1} != 0 ]] && grep -qsx yes "$verdict"; then
		cpu=(-accel kvm -cpu host)
	fi
	[[ ! -e $guest/share/powered ]] || return 0
	touch "$guest/share/powered"
	for disk in "${GUEST_DISKS[@]}"; do
		disks+=(-drive "if=none,id=$disk,cache=unsafe,format=raw,file=$guest/$disk.img"
			-device "virtio-blk-pci,drive=$disk,serial=$disk")
	done
	{
		qemu-system-x86_64 "${cpu[@]}" -smp "$(($(nproc) < 4 ? 1 : 2))" -m 2G -nodefaults -display none -pidfile "$guest/pid" \
			-kernel "$GUEST_SYSTEM"/root/boot/vmlinuz-* -initrd "$GUEST_SYSTEM"/root/boot/initrd.img-* \
			-append "${GUEST_OPTIONS[*]} systemd.hostname=$1" \
			-action panic=shutdown -chardev "file,id=console,path=$guest/console,append=on" -serial chardev:console \
			-drive "if=none,id=root,cache=unsafe,file=$guest/root.qcow2" -device virtio-blk-pci,drive=root "${disks[@]}" \
			-virtfs "local,path=$guest/share,mount_tag=lab,security_model=none" \
			-netdev "dgram,id=link,local.type=unix,local.path=$GUEST_SOCKETS/$1,remote.type=unix,remote.path=$GUEST_SOCKETS/$other" \
			-device "virtio-net-pci,netdev=link,mac=52:54:00:00:00:0$id,romfile=" || true
		rm -f "$guest/share/powered"
	} &>>"$guest/qemu.log" &
}

on() {
	LAB_PAIR=$GUESTS/$1/share timeout --foreground "$GUEST_TIMEOUT" "$LAB_DIR/peer" run \
		"export DEBIAN_FRONTEND=noninteractive; cd ~/rnbd-rust 2>/dev/null; PS4='$1+ '; set -ex -o pipefail; $2"
}

on_both() {
	local status=0
	on server "${2:-$1}" &
	on client "$1" || status=$?
	wait $! && return "$status"
}

eventually() {
	on "$1" "set +x; until $2; do ((SECONDS < 120)) || { rnbdctl list; exit 1; }; sleep 0.5; done"
}

# Reading package lists and indexing man pages would take minutes here.
guests_prepare() {
	on_both 'mkdir rnbd-rust; tar -xf /run/lab/built -C rnbd-rust
		rm -rf /var/lib/apt/lists/* /var/lib/man-db/auto-update
		echo "APT::Get::Assume-Yes true;" >/etc/apt/apt.conf.d/lab'
}

no_faults() {
	if grep -a -E -A 40 "\[ *[0-9.]+\].*($LAB_FAULT_PATTERN|failed to validate module)" "$GUESTS"/*/console; then
		false
	fi
}

# Shutting down ends the agent, so it begins only once the command has returned.
guest_stop() {
	local guest=$GUESTS/$1 deadline=$((SECONDS + GUEST_TIMEOUT))
	on "$1" '{
		until [[ -e /run/lab/down ]]; do sleep 0.5; done
		rm /run/lab/down
		systemctl start --no-block --job-mode=replace-irreversibly poweroff.target
	} &>/dev/null &'
	touch "$guest/share/down"
	while [[ -e $guest/share/powered ]]; do
		((SECONDS < deadline)) || { tail "$guest/console" && return 1; }
		sleep 0.2
	done
	tail -n 5 "$guest/console" | grep -a 'reboot: Power down'
}
