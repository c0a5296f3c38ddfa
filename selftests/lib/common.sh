# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   fail MESSAGE                 ends the case
#   note MESSAGE                 a diagnostic that is shown even if the case passes
#   expect_eq WHAT GOT WANTED
#   expect_error TEXT COMMAND... COMMAND must fail and print TEXT
#   wait_for SECONDS COMMAND...  polls until COMMAND succeeds, or fails the case;
#                                the debug kernel gets four times as long
#   reads FILE VALUE             true if FILE's first line is VALUE; for wait_for
#   absent GLOB                  true if nothing matches; for wait_for
#   closed_all PID               true once a process has no open file; for wait_for
#   put FILE VALUE               writes a line
#   defer COMMAND...             runs when the case ends, last in first out; a
#                                failure there fails the case
#   now_ms                       sets NOW_MS from the clock
#   on_server COMMAND...         runs a program or library function (not one of
#                                the test's own) where the server is
#   server_kill, server_boot     two guests only; after a boot, the server needs
#                                server_net_up and use_server again
#
# Starting a process costs tens of milliseconds under emulation, so these use
# the shell's builtins.

exec {NEVER_READY}<> <(:)
exec {NOTES}>&1
DEFERRED=()
# How long to wait for a thing is stated for the default kernel.
SLOWNESS=1
[[ ${LAB_FLAVOUR:-} != debug ]] || SLOWNESS=4

fail() {
	echo "$*" >&2
	exit 1
}

note() {
	echo "# $*" >&"$NOTES"
}

expect_eq() {
	[[ $2 == "$3" ]] || fail "$1: got '$2', wanted '$3'"
}

expect_error() {
	local text=$1 output
	shift
	if output=$("$@" 2>&1); then
		fail "succeeded, but should have failed with '$text': $*"
	fi
	[[ $output == *"$text"* ]] || fail "$*: wanted '$text', got '$output'"
}

now_ms() {
	# shellcheck disable=SC2034 # for the caller
	NOW_MS=$((${EPOCHREALTIME/[.,]/} / 1000))
}

wait_for() {
	local limit=$(($1 * SLOWNESS)) deadline=$((SECONDS + $1 * SLOWNESS))
	shift
	until "$@"; do
		((SECONDS <= deadline)) || fail "still not true after $limit s: $*"
		read -rt 0.05 -u "$NEVER_READY" || true
	done
}

reads() {
	local line
	{ read -r line <"$1"; } 2>/dev/null && [[ $line == "$2" ]]
}

absent() {
	! compgen -G "$1" >/dev/null
}

closed_all() {
	absent "/proc/$1/fd/*"
}

put() {
	printf '%s\n' "$2" >"$1"
}

# prepare_injector DIRECTORY: lets it fail allocations that may sleep, and without
# the stack dump that would count as a fault of the kernel.
prepare_injector() {
	put "$1/verbose" 0
	put "$1/ignore-gfp-wait" N
}

defer() {
	DEFERRED+=("${*@Q}")
}

# Outside a case: what is deferred from here on runs when this (sub)shell ends.
open_scope() {
	DEFERRED=()
	trap run_deferred EXIT
}

run_deferred() {
	local status=$? i
	for ((i = ${#DEFERRED[@]} - 1; i >= 0; i--)); do
		if ! (eval "${DEFERRED[i]}"); then
			echo "clean-up failed: ${DEFERRED[i]}" >&2
			status=1
		fi
	done
	exit "$status"
}

# LAB_REMOTE is a command that, like `ssh HOST`, runs a shell command line.
on_server() {
	if [[ ${LAB_REMOTE:-} ]]; then
		$LAB_REMOTE "LAB_MODULES=${LAB_MODULES@Q} ${LAB_TOP@Q}/selftests/lib/call ${*@Q}"
	else
		"$@"
	fi
}

server_kill() {
	selftests/lab/peer kill
}

server_boot() {
	selftests/lab/peer boot
}

# counter FILE NAME: sets COUNTER from a file in /proc. Line by line, `read` would
# seek in text that changes.
counter() {
	local text pattern="(^|"$'\n'")$2:? +([0-9]+)"
	read -rd '' text <"/proc/$1" || true
	[[ $text =~ $pattern ]] || fail "/proc/$1 has no $2"
	# shellcheck disable=SC2034 # for the caller
	COUNTER=${BASH_REMATCH[2]}
}
