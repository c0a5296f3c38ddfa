# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
#   manual PAGE HEADING [N]   prints the Nth sh block under that heading of
#                             Documentation/operators/PAGE.md, or a command that fails;
#                             $MANUAL names another directory of pages
#   readme server|client      prints that host's part of the README's commands

manual() {
	awk -v heading="$2" -v wanted="${3:-1}" '
		/^```/ { taken = !fenced && here && $0 == "```sh" && ++blocks == wanted; fenced = !fenced; next }
		!fenced && sub(/^#+ /, "") { here = $0 == heading }
		taken { print; found = 1 }
		END { if (!found) print "echo \"the manual has no block " wanted " under " heading "\"; false" }
	' "${MANUAL:-$LAB_TOP/Documentation/operators}/$1.md"
}

readme() {
	manual ../../README "On your own hosts" | awk -v RS= -v start="# On the $1" '
		index($0, start) == 1 { print; found = 1 }
		END { if (!found) print "echo \"the README has nothing under " start "\"; false" }'
}
