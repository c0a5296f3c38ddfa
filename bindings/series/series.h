/* SPDX-License-Identifier: GPL-2.0 */
/* What differs in C between kernel series. */

#include <linux/fs_struct.h>

/* A kernel without this gives its threads the initial root as their own. */
#ifndef scoped_with_init_fs
#define __override_init_fs() NULL
#define __revert_init_fs(old) ((void)(old))
#endif
