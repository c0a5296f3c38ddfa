/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The assembly of a static branch. The kernel crate's own macro reads a file
 * that only the kernel's build tree has, and no headers package.
 */

#include <linux/jump_label.h>

// Cut here.

::kernel::concat_literals!(ARCH_STATIC_BRANCH_ASM("{tracepoint} + {key}", "{on}"))
