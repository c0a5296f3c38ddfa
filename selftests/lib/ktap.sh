# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   add_case NAME COMMAND...  registers a case
#   run_cases                 runs them in order and prints KTAP: a test's last line
#
# A case runs in a subshell under `set -e`, with an empty directory in $SCRATCH.
# Its output is shown only if it fails. It also fails if the kernel warns, or
# after CASE_TIMEOUT seconds, which abandons the remaining cases. Remember that
# `set -e` ignores `! command`: write `if command; then fail ...; fi`.
#
# LAB_CASES, a regular expression, selects cases by name. LAB_OMIT leaves some out.

CASE_TIMEOUT=${CASE_TIMEOUT:-240}
CASE_NAMES=()
CASE_COMMANDS=()

add_case() {
	[[ $1 =~ ${LAB_CASES:-.} ]] || return 0
	[[ ! ${LAB_OMIT:-} || ! $1 =~ $LAB_OMIT ]] || return 0
	CASE_NAMES+=("$1")
	shift
	CASE_COMMANDS+=("${*@Q}")
}

# run_case COMMAND: sets VERDICT to ok, failed or hung.
run_case() {
	local warnings job timer first status=0
	read -r warnings </sys/kernel/warn_count
	(
		set -E
		trap 'echo "${BASH_SOURCE[0]##*/}:$LINENO: status $?: $BASH_COMMAND" >&2' ERR
		open_scope
		eval "$1"
	) &>"$SCRATCH.log" &
	job=$!
	sleep $((CASE_TIMEOUT * SLOWNESS)) &>/dev/null {NOTES}>&- &
	timer=$!
	wait -n -p first "$job" "$timer" || status=$?
	if [[ $first == "$timer" ]]; then
		echo "no end after $((CASE_TIMEOUT * SLOWNESS)) s" >>"$SCRATCH.log"
		echo w >/proc/sysrq-trigger
		VERDICT=hung
		return
	fi
	kill "$timer"
	if ! reads /sys/kernel/warn_count "$warnings"; then
		echo "the kernel warned" >>"$SCRATCH.log"
		status=1
	fi
	if ((status)); then VERDICT=failed; else VERDICT=ok; fi
}

run_cases() {
	local i name start status=0 directory
	directory=$(mktemp -d)
	echo "KTAP version 1"
	echo "1..${#CASE_NAMES[@]}"
	for i in "${!CASE_NAMES[@]}"; do
		name=${CASE_NAMES[i]} start=$SECONDS SCRATCH=$directory/$i
		mkdir "$SCRATCH"
		echo "<6>selftest: $name" >/dev/kmsg
		run_case "${CASE_COMMANDS[i]}"
		if [[ $VERDICT == ok ]]; then
			echo "ok $((i + 1)) $name # $((SECONDS - start)) s"
			rm -rf "$SCRATCH"
			continue
		fi
		status=1
		{
			tail -n 40 "$SCRATCH.log"
			dmesg | tac | sed '/ selftest: /q' | tac | tail -n 80
		} | sed 's/^/# /' || true
		echo "not ok $((i + 1)) $name"
		if [[ $VERDICT == hung ]]; then
			echo "Bail out! A case hangs."
			break
		fi
	done
	return "$status"
}
