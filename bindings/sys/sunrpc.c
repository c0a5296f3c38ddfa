// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros that bindings/sunrpc needs, as symbols. */

#include "sunrpc.h"

bool rdma_rust_xprt_connected(struct rpc_xprt *xprt)
{
	return xprt_connected(xprt);
}

void rdma_rust_xprt_set_connected(struct rpc_xprt *xprt)
{
	xprt_set_connected(xprt);
}

void rdma_rust_xprt_clear_connecting(struct rpc_xprt *xprt)
{
	xprt_clear_connecting(xprt);
}

void rdma_rust_xprt_set_bound(struct rpc_xprt *xprt)
{
	xprt_set_bound(xprt);
}

void rdma_rust_xprt_add_slot(struct rpc_xprt *xprt, struct rpc_rqst *rqst)
{
	list_add_tail(&rqst->rq_list, &xprt->free);
}

unsigned short rdma_rust_rpc_get_port(const struct sockaddr *address)
{
	return rpc_get_port(address);
}

void rdma_rust_rpc_set_port(struct sockaddr *address, unsigned short port)
{
	rpc_set_port(address, port);
}

bool rdma_rust_rpc_expects_reply(struct rpc_task *task)
{
	return rpc_reply_expected(task);
}

void rdma_rust_rpc_set_error(struct rpc_task *task, int error)
{
	cmpxchg(&task->tk_rpc_status, 0, error);
}

bool rdma_rust_rpc_is_sealed(const struct rpc_rqst *rqst)
{
	return test_bit(RPCAUTH_AUTH_DATATOUCH, &rqst->rq_cred->cr_auth->au_flags);
}

void *rdma_rust_rpc_alloc_buffer(size_t size)
{
	return kzalloc(size, rpc_task_gfp_mask());
}

struct page *rdma_rust_rpc_alloc_page(void)
{
	return alloc_page(rpc_task_gfp_mask() | __GFP_ZERO);
}

void *rdma_rust_rpc_page_address(struct page *page)
{
	return page_address(page);
}

void rdma_rust_rpc_buf_init(struct xdr_buf *buf, void *start, size_t len)
{
	xdr_buf_init(buf, start, len);
}

void rdma_rust_rpc_wait_for_value(unsigned int *word, unsigned int value)
{
	wait_var_event(word, smp_load_acquire(word) == value);
}

void rdma_rust_rpc_init_work(struct work_struct *work, work_func_t run)
{
	INIT_WORK(work, run);
}

void rdma_rust_rpc_schedule_work(struct work_struct *work)
{
	schedule_work(work);
}

bool rdma_rust_rpc_owner_is_leaving(struct module *module)
{
	return module && !module_is_live(module);
}
