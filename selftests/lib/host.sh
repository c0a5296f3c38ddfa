# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   plan N                   starts the KTAP output
#   check NAME COMMAND...    one case; its output is shown only if it fails
#   finish                   exits, with 1 if a case failed

CHECKS=0
FAILED=0

plan() {
	echo "KTAP version 1"
	echo "1..$1"
}

check() {
	local name=$1 output
	shift
	CHECKS=$((CHECKS + 1))
	if output=$("$@" 2>&1); then
		echo "ok $CHECKS $name"
	else
		FAILED=1
		tail -n 200 <<<"$output" | sed 's/^/# /'
		echo "not ok $CHECKS $name"
	fi
}

finish() {
	exit "$FAILED"
}
