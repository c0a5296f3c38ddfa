# SPDX-License-Identifier: GPL-2.0
#
# Prints "PASSED FAILED" for one test's output. `status` is the test's exit
# status, and `indent` what its KTAP lines start with. A skip fails, and so does
# each planned case that never reported. With `plan_optional`, a program that
# prints no KTAP is one case.

$0 ~ "^" indent "1\\.\\.[0-9]+" { planned = substr($1, 4) + 0; has_plan = 1 }
$0 ~ "^" indent "ok( |$)" { if (toupper($0) ~ /# *(SKIP|TODO)/) failed++; else passed++ }
$0 ~ "^" indent "not ok( |$)" { failed++ }

END {
	seen = passed + failed
	if (plan_optional && !has_plan && !seen && !status)
		passed = 1
	else if (seen < planned)
		failed += planned - seen
	else if (!failed && (status || !seen || seen != planned))
		failed = 1
	print passed + 0, failed + 0
}
