# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Checks on the transcripts $RECORDS/c and $RECORDS/rust. They load no module.

ALLOWED=selftests/differential/allowed

complain() {
	echo "$*" >&2
	((++COMPLAINTS))
}

# Prints "KEY | C | RUST" for each key whose values differ. An action's uevents
# are compared only if its outcome is the same.
differences() {
	awk -F'\t' '
		{ value[FILENAME == ARGV[1], $1] = $2; keys[$1] }
		function of(c, key) { return (c, key) in value ? value[c, key] : "(none)" }
		END {
			for (key in keys) {
				action = key
				if (sub(/: uevents of [^ ]+$/, "", action) && of(1, action) != of(0, action))
					continue
				if (of(1, key) "" != of(0, key) "")
					print key " | " of(1, key) " | " of(0, key)
			}
		}' "$RECORDS/c" "$RECORDS/rust" | sort
}

differences_are_as_listed() {
	local COMPLAINTS=0 patterns found line i
	local -A used=()
	differences >"$SCRATCH/found"
	mapfile -t found <"$SCRATCH/found"
	mapfile -t patterns < <(grep -v '^[#=]\|^$' "$ALLOWED")
	for line in "${found[@]}"; do
		for i in "${!patterns[@]}"; do
			# A backslash stands for itself.
			# shellcheck disable=SC2053
			[[ ${line//\\/%} == ${patterns[i]//\\/%} ]] || continue
			used[$i]=1
			continue 2
		done
		complain "not listed: ${line:0:400}"
	done
	for i in "${!patterns[@]}"; do
		[[ ${used[$i]:-} ]] || complain "listed, but did not occur: ${patterns[i]}"
	done
	note "${#found[@]} of $(wc -l <"$RECORDS/rust") observations differ; ${#patterns[@]} lines are listed"
	((COMPLAINTS == 0))
}

differences_are_explained() {
	local COMPLAINTS=0 rows row line quote=''
	mapfile -t rows <Documentation/reference/differences.md
	while IFS= read -r line; do
		case $line in
		'#'*) ;;
		'') quote='' ;;
		'= '*)
			quote=${line#= }
			for row in "${rows[@]}"; do
				[[ $row != "| "*"$quote"*" | "?*" |" ]] || continue 2
			done
			complain "no row of differences.md has: $quote"
			;;
		*) [[ $quote ]] || complain "has no explanation: $line" ;;
		esac
	done <"$ALLOWED"
	((COMPLAINTS == 0))
}

# own_files c|rust: prints "PAGE NAME MODE" for each file and parameter that the
# modules, not the driver core, create.
own_files() {
	local path type mode _
	sed -n 's/^tree [^ ]*: \(.*\)\t\([fl] [0-9]*\).*/\1 \2/p' "$RECORDS/$1" |
		grep -Ev '^class/|/(uevent|subsystem) |/power/|ctl/devices/[^/]* ' |
		while read -r path type mode _; do
			page_of "$path"
			[[ ! $PAGE ]] || echo "$PAGE ${path##*/} $type$mode"
		done | sort -u
}

files_are_described() {
	local COMPLAINTS=0 count=0 page name text row
	own_files rust >"$SCRATCH/files"
	while read -r page name _; do
		IFS= read -rd '' text <"Documentation/reference/ABI/$page.md" || true
		row=$'\n'"\\| [^|]*[\`/]$name\`[^|]* \\|"
		[[ $text =~ $row ]] || complain "ABI/$page.md has no row for $name"
		((++count))
	done <"$SCRATCH/files"
	note "$count files and parameters"
	((count > 0 && COMPLAINTS == 0))
}

script_covers_c() {
	local COMPLAINTS=0 page name mode writes actions
	writes=$'\n'$(<"$RECORDS/c.writes")
	own_files c >"$SCRATCH/files"
	while read -r page name mode; do
		[[ $mode == f644 ]] || continue
		[[ $writes == *$'\n'"$page $name ok"* ]] || complain "no valid write to $page $name"
		[[ $writes == *$'\n'"$page $name $EINVAL"* ]] || complain "no invalid write to $page $name"
	done <"$SCRATCH/files"
	mapfile -t actions <"$RECORDS/c.actions"
	note "${#actions[@]} actions; C has $(wc -l <"$SCRATCH/files") files and parameters"
	((${#actions[@]} >= 150 && COMPLAINTS == 0))
}
