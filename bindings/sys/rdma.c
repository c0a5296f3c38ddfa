// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros that bindings/rdma needs, as symbols. */

#include "rdma.h"

int rdma_rust_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr,
			   const struct ib_send_wr **bad_wr)
{
	return ib_post_send(qp, wr, bad_wr);
}
