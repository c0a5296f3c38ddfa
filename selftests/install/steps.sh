# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   step NAME COMMAND...   one case, under `set -e`, which may rely on those
#                          before it; its output is shown only if it fails
#   end_steps              prints the plan and exits, with 1 if a case failed
#
# LAB_CASES, a regular expression, selects cases by name. All output is also
# kept in $WORK/STAGE.log.

STEPS=0
FAILED=0
STEP_LOG=$WORK/${0##*/}.log
mkdir -p "$WORK"
: >"$STEP_LOG"
echo "KTAP version 1"

step() {
	local name=$1 start=$SECONDS status=0
	shift
	[[ $name =~ ${LAB_CASES:-.} ]] || return 0
	((++STEPS))
	# As a condition, the subshell would ignore `set -e`.
	(set -e && "$@") &>"$STEP_LOG.last" &
	wait $! || status=$?
	cat - "$STEP_LOG.last" <<<"== $name" >>"$STEP_LOG"
	if ((status)); then
		FAILED=1
		tail -n 60 "$STEP_LOG.last" | sed 's/^/# /'
		printf 'not '
	fi
	echo "ok $STEPS $name # $((SECONDS - start)) s"
}

end_steps() {
	echo "1..$STEPS"
	exit "$FAILED"
}
