# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Path N joins interface cltN (10.77.N.1, rxe_cltN) to srvN (10.77.N.2,
# rxe_srvN): by a veth pair in one guest, by a virtio link in two.
#
#   net_up COUNT [MTU]         paths 0 to COUNT - 1; the MTU is 9000 by default.
#                              Sets PATHS[N], as for path= and add_path, and
#                              PATH_NAMES[N], the path's directory in sysfs.
#   server_net_up              the server's half again, after server_boot
#   net_down                   one guest only
#   path_cut N, path_mend N    silent loss in both directions. rxe fails a queue
#                              pair that resends past a registration, in 0.54 s.
#   link_mute IF, link_unmute IF   drops what IF receives: one direction
#   link_down IF, link_up IF   a loud cut: rxe fails every queue pair at once and
#                              never recovers, so link_up replaces the rxe device
#   rxe_add IF, rxe_remove IF
#   path_packets N             prints how many packets the client has sent on it
#   rdma_resources             prints how many queue pairs, regions and domains
#                              there are, but for ib_core's own
#   no_resources_left          true if that is none
#
# The link_* and rxe_* functions act where they run: use on_server for srvN.

PATHS=()
PATH_NAMES=()

has_gid() {
	local file gid
	for file in /sys/class/infiniband/"$1"/ports/1/gids/[0-7]; do
		read -r gid <"$file" 2>/dev/null || continue
		[[ $gid != *:ffff:0a4d:* ]] || return 0
	done
	return 1
}

rxe_add() {
	rdma link add "rxe_$1" type rxe netdev "$1"
	wait_for 10 has_gid "rxe_$1"
	wait_for 10 reads "/sys/class/infiniband/rxe_$1/ports/1/state" "4: ACTIVE"
}

rxe_remove() {
	rdma link delete "rxe_$1"
}

# link_configure IF MTU
link_configure() {
	local host=1 conf=/proc/sys/net/ipv4/conf
	[[ $1 == clt* ]] || host=2
	# Both ends may be local addresses, and yet packets must cross the link.
	put "$conf/all/rp_filter" 0
	put "$conf/$1/rp_filter" 0
	put "$conf/$1/accept_local" 1
	put "$conf/$1/arp_ignore" 1
	ip -batch - <<-EOF
		address add 10.77.${1:3}.$host/24 dev $1
		link set $1 address 52:54:00:00:0${1:3}:0$host mtu $2 up
	EOF
	pin_neighbour "$1"
}

# An ARP reply can be so quick here that ib_core misses it, and then it looks
# again only when the address resolution times out.
pin_neighbour() {
	local host=2
	[[ $1 == clt* ]] || host=1
	ip neighbour replace "10.77.${1:3}.$host" lladdr "52:54:00:00:0${1:3}:0$host" dev "$1" nud permanent
}

# virtio_links_up clt|srv COUNT MTU
virtio_links_up() {
	local n link
	modprobe rdma_rxe
	for ((n = 0; n < $2; n++)); do
		for link in /sys/class/net/*; do
			[[ $(<"$link/address") != 52:54:00:00:0$n:* ]] || ip link set "${link##*/}" name "$1$n"
		done
		link_configure "$1$n" "$3"
		rxe_add "$1$n"
	done
}

server_net_up() {
	on_server virtio_links_up srv "${#PATHS[@]}" "$NET_MTU"
}

net_up() {
	local n
	NET_MTU=${2:-9000}
	for ((n = 0; n < $1; n++)); do
		PATHS[n]=ip:10.77.$n.1,ip:10.77.$n.2
		# shellcheck disable=SC2034 # for tests
		PATH_NAMES[n]=${PATHS[n]/,/@}
	done
	if [[ ${LAB_PAIR:-} ]]; then
		virtio_links_up clt "$1" "$NET_MTU"
		server_net_up
		return
	fi
	modprobe rdma_rxe
	net_down
	for ((n = 0; n < $1; n++)); do
		ip link add "clt$n" type veth peer name "srv$n"
		link_configure "clt$n" "$NET_MTU"
		link_configure "srv$n" "$NET_MTU"
		rxe_add "clt$n"
		rxe_add "srv$n"
	done
}

net_down() {
	local link
	for link in /sys/class/infiniband/rxe_{clt,srv}*; do
		[[ ! -e $link ]] || rxe_remove "${link##*_}"
	done
	for link in /sys/class/net/clt*; do
		[[ ! -e $link ]] || ip link delete "${link##*/}"
	done
}

# The drop is on input, because rxe notices one on output.
link_mute() {
	nft "add table inet mute_$1;
		add chain inet mute_$1 input { type filter hook prerouting priority 0; };
		add rule inet mute_$1 input iifname $1 drop"
}

link_unmute() {
	nft "add table inet mute_$1; delete table inet mute_$1"
}

path_cut() {
	link_mute "clt$1"
	on_server link_mute "srv$1"
}

path_mend() {
	on_server link_unmute "srv$1"
	link_unmute "clt$1"
}

link_down() {
	ip link set "$1" down
}

link_up() {
	rxe_remove "$1"
	ip link set "$1" up
	pin_neighbour "$1"
	rxe_add "$1"
}

path_packets() {
	echo "$(<"/sys/class/net/clt$1/statistics/tx_packets")"
}

rdma_resources() {
	{ rdma resource show qp && rdma resource show mr && rdma resource show pd; } | grep -vc 'ib_core' || true
}

no_resources_left() {
	(($(rdma_resources) == 0))
}
