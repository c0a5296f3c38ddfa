/* SPDX-License-Identifier: GPL-2.0 */

#include <linux/mm.h>
#include <linux/sunrpc/addr.h>
#include <linux/sunrpc/bc_xprt.h>
#include <linux/sunrpc/clnt.h>
#include <linux/wait_bit.h>

/* Its enum has no name by which bindgen could be asked for it. */
static const int RUST_IPPROTO_TCP = IPPROTO_TCP;
