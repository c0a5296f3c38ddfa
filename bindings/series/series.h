/* SPDX-License-Identifier: GPL-2.0 */
/* What differs in C between kernel series. */

#include <linux/fs_struct.h>
#include <linux/workqueue.h>

#ifdef scoped_with_init_fs
#define call_from_initial_root(fn, arg) ({ long result; scoped_with_init_fs() result = fn(arg); result; })
#else
/* Such a kernel gives its own threads the initial root, and no other task a way to borrow it. */
#define call_from_initial_root(fn, arg) \
	(current->flags & PF_KTHREAD ? fn(arg) : work_on_cpu(raw_smp_processor_id(), fn, arg))
#endif
