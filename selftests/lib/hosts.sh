# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# For tests of who may write. Source it after all.sh, admin.sh and paths.sh.
#
# A HOST is a session with one path. It comes from the address of link 0 if its
# name starts with "a", and otherwise from that of link 1.
#
#   host_maps HOST DEVICE [OPTION...]   map_disk in that session
#   host_maps_now HOST DEVICE [OPTION...]   and map_now
#   host_leaves HOST           its path goes; returns once the server has noticed
#   host_returns HOST          its path connects, anew if it is up
#   host_address HOST          prints it, as for a rule
#   admit_hosts DEVICE         replaces the rule for everybody by one for each link
#   stamp DISK TEXT [FLAGS]    writes TEXT into block 1: durably, or with those of dd
#   expect_stamp DEVICE TEXT   block 1 of the server's DEVICE must have it
#   goes_on DISK DEVICE        with no help, DISK must take a write to DEVICE
#   stays_out DISK DEVICE [CAUSE]   neither waiting nor a remap may let DISK write.
#                              Without CAUSE, it is a C client's.
#   stands DISK STANDING       true if `state`, `io` and the keyword of `cause` are
#                              these three words; for wait_for
#   expect_standing DISK STANDING, await_standing DISK STANDING
#   claim_of HOST              sets CLAIM_KEY and CLAIM_STATE; false if it has none
#   claim_is HOST STATE        for wait_for
#   expect_claim HOST STATE

link_of() {
	LINK=1
	[[ $1 != a* ]] || LINK=0
}

host_address() {
	link_of "$1"
	echo "${PATHS[LINK]%,*}"
}

host_maps_now() {
	link_of "$1"
	map_now "$2" "sessname=$1" "path=${PATHS[LINK]}" "${@:3}"
}

host_maps() {
	host_maps_now "$@" || return
	defer unmap_if_mapped "$DISK_LINK"
}

host_leaves() {
	link_of "$1"
	put "/sys/class/rtrs-client/$1/paths/${PATH_NAMES[LINK]}/disconnect" 1
	on_server wait_for 20 session_has_ended "$1"
}

host_returns() {
	link_of "$1"
	wait_for 30 put "/sys/class/rtrs-client/$1/paths/${PATH_NAMES[LINK]}/reconnect" 1
}

admit_hosts() {
	put "$SERVER_CTL/revoke" '* *'
	put "$SERVER_CTL/allow" "$(host_address a) $1 rw"
	put "$SERVER_CTL/allow" "$(host_address b) $1 rw"
}

stamp() {
	dd of="$1" bs=4k seek=1 count=1 conv=sync,nocreat,notrunc oflag="${3:-direct,dsync}" status=none <<<"$2"
}

# stamp_on DEVICE: sets STAMP.
stamp_on() {
	on_server dd if="$1" bs=4k skip=1 count=1 iflag=direct status=none >"$SCRATCH/stamp"
	read -r STAMP <"$SCRATCH/stamp" || true
}

expect_stamp() {
	stamp_on "$1"
	expect_eq "the data on $1" "$STAMP" "$2"
}

goes_on() {
	local text="${1##*/} goes on $SRANDOM"
	wait_for 20 reads "/sys/block/${1##*/}/rnbd/state" open
	stamp "$1" "$text"
	expect_stamp "$2" "$text"
}

# The first write waits for the answer to the reopen that the client makes by itself.
stays_out() {
	local before written=0
	stamp_on "$2"
	before=$STAMP
	if stamp "$1" "the old writer"; then written=1; fi
	attempt "/sys/block/${1##*/}/rnbd/remap_device" 1
	if stamp "$1" "the old writer"; then written=1; fi
	expect_stamp "$2" "$before"
	((!written)) || fail "a write to $1 succeeded"
	expect_eq remap_device "$OUTCOME" "$ESTALE"
	expect_reads "/sys/block/${1##*/}/rnbd/state" closed
	(($# < 3)) || expect_standing "$1" "closed stopped $3"
}

stands() {
	local directory=/sys/block/${1##*/}/rnbd state='' io='' cause=''
	read -r state <"$directory/state"
	{ read -r io <"$directory/io" && IFS=: read -r cause _ <"$directory/cause"; } 2>/dev/null || true
	STANDING="$state $io $cause"
	[[ $STANDING == "$2" ]]
}

expect_standing() {
	stands "$@" || fail "$1 is '$STANDING', wanted '$2'"
}

await_standing() {
	(wait_for 10 stands "$@") || expect_standing "$@"
}

claim_of() {
	local session
	while read -r CLAIM_KEY CLAIM_STATE _ _ _ _ session _; do
		[[ $session != "$1" ]] || return 0
	done <<<"$(on_server cat "$SERVER_CTL/claims")"
	# shellcheck disable=SC2034 # for the caller
	CLAIM_KEY='' CLAIM_STATE=none
	return 1
}

claim_is() {
	claim_of "$1" || true
	[[ $CLAIM_STATE == "$2" ]]
}

expect_claim() {
	claim_is "$@" || fail "the claim of $1 is '$CLAIM_STATE', wanted '$2'"
}
