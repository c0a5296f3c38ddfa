/* SPDX-License-Identifier: GPL-2.0 */

#include <crypto/sha2.h>
#include <crypto/utils.h>
#include <keys/user-type.h>
#include <linux/cpumask.h>
#include <linux/cred.h>
#include <linux/device.h>
#include <linux/gfp.h>
#include <linux/jiffies.h>
#include <linux/key-type.h>
#include <linux/kobject.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/rcupdate.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/shrinker.h>
#include <linux/swap.h>
#include <linux/sysfs.h>
#include <linux/wait.h>
#include <linux/workqueue.h>

/* bindgen cannot evaluate macros that hold a cast. */
static const gfp_t RUST_GFP_IO = __GFP_IO;
static const gfp_t RUST_GFP_NOMEMALLOC = __GFP_NOMEMALLOC;
static const gfp_t RUST_GFP_NORETRY = __GFP_NORETRY;
