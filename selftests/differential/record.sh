# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Carries out admin actions and writes down what happened, in lines of a key, a
# tab and a value. Nothing here knows what should happen.
#
#   record c|rust FILE     runs all of actions.sh on that stack
#   send FILE LINE...      one action for each line
#   act NAME FILE TEXT     one action with a name of its own, and no newline added
#   run NAME COMMAND...    one action: a program, of which the last line counts
#   load MODULE SETTING... one action; notes the parameters if it loads
#   show FILE...           notes their contents
#   snapshot NAME          notes the type, mode and content of every entry
#   await_uevent REGEX     waits for one that the last action causes

OWN_TREES=(/sys/devices/virtual/{rnbd,rtrs}-{client,server} /sys/class/{rnbd,rtrs}-{client,server}
	/sys/module/{rnbd,rtrs}_{client,server}/parameters)
printf -v LONG_NAME 'x%.0s' {1..254}

# entry KEY VALUE: sets KEY to the key as written, which is unique.
entry() {
	local value=${2//$'\n'/\\n} count
	KEY=${1//$'\n'/\\n}
	KEY=${KEY//$'\r'/\\r}
	KEY=${KEY//$'\t'/\\t}
	count=$((${KEY_COUNT[$KEY]:-0} + 1))
	KEY_COUNT[$KEY]=$count
	((count == 1)) || KEY+=" #$count"
	value=${value//$'\t'/\\t}
	printf '%s\t%s\n' "${KEY//$LONG_NAME/LONG}" "${value//$LONG_NAME/LONG}" >&"$TRANSCRIPT"
}

# The server learns of a closed path later than the client does.
server_has_caught_up() {
	local path session connected=0 served=(/sys/devices/virtual/rtrs-server/*/paths/*)
	local -A live=()
	for path in /sys/devices/virtual/rtrs-client/*/paths/*; do
		reads "$path/state" connected || continue
		session=${path%/paths/*}
		live[${session##*/}]=1
		((++connected))
	done
	for session in /sys/devices/virtual/rtrs-server/* "$SERVER_CTL"/devices/*/sessions/*; do
		[[ ${live[${session##*/}]:-} ]] || return 1
	done
	for path in "$SERVER_CTL"/devices/*; do
		compgen -G "$path/sessions/*" >/dev/null || return 1
	done
	((${#served[@]} == connected))
}

# The C server frees a path after it has left sysfs, and until then refuses its
# addresses. The name of a running worker has a "+" and its queue.
c_server_is_idle() {
	local file name
	for file in /proc/[0-9]*/comm; do
		{ read -r name <"$file"; } 2>/dev/null || continue
		[[ $name != *+rtrs_server* ]] || return 1
	done
}

begin_action() {
	uevents_mark
}

# end_action NAME OUTCOME: the uevents up to the next action are this one's.
end_action() {
	entry "$TOPIC: $1" "$2"
	printf '%s\t%s\n' "$UEVENT_NUMBER" "$KEY" >&"$ACTIONS"
	[[ ${UNSETTLED:-} ]] || wait_for 30 server_has_caught_up
}

await_uevent() {
	wait_for 30 uevent_seen "$UEVENT_NUMBER" "$1"
}

# page_of PATH: sets PAGE to the page of Documentation/reference/ABI that is about it.
page_of() {
	case $1 in
	*/rnbd/*) PAGE=rnbd-disk ;;
	*rnbd?client*) PAGE=rnbd-client ;;
	*rnbd?server*) PAGE=rnbd-server ;;
	*rtrs?client*) PAGE=rtrs-client ;;
	*rtrs?server*) PAGE=rtrs-server ;;
	*) PAGE='' ;;
	esac
}

write_file() {
	begin_action
	attempt "$1" "$2"
	page_of "$1"
	echo "$PAGE ${1##*/} $OUTCOME" >&"$WRITES"
}

act() {
	write_file "$2" "$3"
	end_action "$1" "$OUTCOME"
}

send() {
	local line
	for line in "${@:2}"; do
		act "'$line' > ${1##*/}" "$1" "$line"$'\n'
	done
}

run_program() {
	local lines status=0
	begin_action
	"$@" &>"$SCRATCH/output" || status=$?
	mapfile -t lines <"$SCRATCH/output"
	OUTCOME=ok
	((${#lines[@]} == 0)) || OUTCOME=${lines[-1]##*: }
	((status == 0)) || OUTCOME="fails: $OUTCOME"
}

run() {
	run_program "${@:2}"
	end_action "$1" "$OUTCOME"
}

load() {
	local module=$1 setting
	run_program insmod "${MODULE_FILES[$module]}" "${@:2}"
	if [[ $OUTCOME == ok ]]; then
		for setting in "${@:2}"; do
			content "/sys/module/$module/parameters/${setting%%=*}"
			OUTCOME+=" ${CONTENT:0:40}"
		done
	fi
	setting=$*
	end_action "load ${setting:0:70}" "$OUTCOME"
}

unload() {
	run "unload $*" rmmod "$@"
}

content() {
	CONTENT=''
	{ IFS= read -rd '' CONTENT <"$1"; } 2>/dev/null || [[ -r $1 ]] || CONTENT='(no such file)'
}

show() {
	local file
	for file; do
		content "$file"
		page_of "$file"
		entry "$TOPIC: read ${PAGE:-disk} ${file##*/}" "$CONTENT"
	done
}

snapshot() {
	local roots=() root type mode path target
	for root in "${OWN_TREES[@]}" /sys/devices/virtual/block/rnbd*; do
		[[ ! -e $root ]] || roots+=("$root")
	done
	((${#roots[@]})) || return 0
	find "${roots[@]}" -printf '%y %m %p %l\n' >"$SCRATCH/tree"
	while read -r type mode path target; do
		CONTENT=$target
		[[ $type != f ]] || content "$path"
		# Of what depends on timing or on the order of loading, the form counts.
		case $path in
		*/stats/rdma | */cpu_migration_* | */cur_latency | */diskseq | */dev | */bdi)
			CONTENT=${CONTENT//+([0-9])/N}
			;;
		*/block/*/uevent) CONTENT=${CONTENT//@(MAJOR|MINOR|DISKSEQ)=+([0-9])/N} ;;
		*/block/*/stat) CONTENT='' ;;
		esac
		path=${path#/sys/}
		entry "tree $1: ${path#devices/virtual/}" "$type $mode${CONTENT:+ $CONTENT}"
	done <"$SCRATCH/tree"
}

# Each action's uevents, by subsystem: the order across subsystems is a race.
uevents_by_action() {
	uevents_since 0 | sort -n | awk -v long="$LONG_NAME" '
		BEGIN { actions = at = 0 }
		NR == FNR { start[++actions] = $1 + 0; sub(/^[0-9]+\t/, ""); key[actions] = $0; next }
		$4 ~ /\/(rnbd|rtrs-)/ && $2 != "module" {
			while (at < actions && start[at + 1] < $1 + 0)
				at++
			name = key[at] ": uevents of " $2
			$1 = $2 = ""
			gsub(long, "LONG")
			events[name] = events[name] substr($0, 3) ";"
		}
		END { for (name in events) print name "\t" events[name] }' "$1" -
}

record() {
	local module
	local -A KEY_COUNT=() MODULE_FILES=()
	shopt -s nullglob
	exec {TRANSCRIPT}>"$2" {ACTIONS}>"$2.actions" {WRITES}>"$2.writes"

	# This leaves what the four modules depend on.
	use_stack "$1-$1" Y
	defer drop_stack
	for module in {rnbd,rtrs}_{client,server}; do
		if [[ $1 == c ]]; then
			MODULE_FILES[$module]=$(modinfo -n "$module")
		else
			MODULE_FILES[$module]=$(find "$LAB_MODULES/" -name "$module.ko" -print -quit)
		fi
	done
	rmmod {rnbd,rtrs}_{client,server}

	uevents_watch
	all_actions
	uevents_flush
	uevents_by_action "$2.actions" >&"$TRANSCRIPT"
}
