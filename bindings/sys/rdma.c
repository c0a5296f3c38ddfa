// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros that bindings/rdma and bindings/datagram need, as symbols. */

#include "rdma.h"

bool rdma_rust_ib_device_try_get(struct ib_device *dev)
{
	return ib_device_try_get(dev);
}

void rdma_rust_ib_dealloc_pd(struct ib_pd *pd)
{
	ib_dealloc_pd(pd);
}

void rdma_rust_cq_poller_disable(struct ib_cq *cq)
{
	irq_poll_disable(&cq->iop);
}

void rdma_rust_cq_poller_mask(struct ib_cq *cq)
{
	set_bit(IRQ_POLL_F_DISABLE, &cq->iop.state);
}

void rdma_rust_cq_poller_enable(struct ib_cq *cq)
{
	irq_poll_enable(&cq->iop);
}

void rdma_rust_cq_work_disable(struct ib_cq *cq)
{
	disable_work_sync(&cq->work);
}

unsigned long rdma_rust_rcu_get_state(void)
{
	return get_state_synchronize_rcu();
}

void rdma_rust_rcu_wait_since(unsigned long state)
{
	cond_synchronize_rcu_expedited(state);
}

void rdma_rust_ib_update_fast_reg_key(struct ib_mr *mr, u8 key)
{
	ib_update_fast_reg_key(mr, key);
}

bool rdma_rust_rdma_protocol_iwarp(const struct ib_device *dev, u32 port)
{
	return rdma_protocol_iwarp(dev, port);
}

enum rdma_ah_attr_type rdma_rust_rdma_ah_find_type(struct ib_device *dev, u32 port)
{
	return rdma_ah_find_type(dev, port);
}

void rdma_rust_rdma_ah_set_dlid(struct rdma_ah_attr *attr, u32 lid)
{
	rdma_ah_set_dlid(attr, lid);
}

u32 rdma_rust_rdma_ah_get_dlid(const struct rdma_ah_attr *attr)
{
	return rdma_ah_get_dlid(attr);
}

void rdma_rust_rdma_destroy_ah(struct ib_ah *ah, u32 flags)
{
	rdma_destroy_ah(ah, flags);
}

int rdma_rust_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr,
			   const struct ib_send_wr **bad_wr)
{
	return ib_post_send(qp, wr, bad_wr);
}

int rdma_rust_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr,
			   const struct ib_recv_wr **bad_wr)
{
	return ib_post_recv(qp, wr, bad_wr);
}

u64 rdma_rust_ib_dma_map_single(struct ib_device *dev, void *start, size_t len,
				enum dma_data_direction dir)
{
	return ib_dma_map_single(dev, start, len, dir);
}

int rdma_rust_ib_dma_mapping_error(struct ib_device *dev, u64 addr)
{
	return ib_dma_mapping_error(dev, addr);
}

void rdma_rust_ib_dma_unmap_single(struct ib_device *dev, u64 addr, size_t len,
				   enum dma_data_direction dir)
{
	ib_dma_unmap_single(dev, addr, len, dir);
}

void rdma_rust_ib_dma_sync_single_for_cpu(struct ib_device *dev, u64 addr, size_t len,
					  enum dma_data_direction dir)
{
	ib_dma_sync_single_for_cpu(dev, addr, len, dir);
}

void rdma_rust_ib_dma_sync_single_for_device(struct ib_device *dev, u64 addr, size_t len,
					     enum dma_data_direction dir)
{
	ib_dma_sync_single_for_device(dev, addr, len, dir);
}

int rdma_rust_ib_dma_map_sg(struct ib_device *dev, struct scatterlist *sg, int count,
			    enum dma_data_direction dir)
{
	return ib_dma_map_sg(dev, sg, count, dir);
}

void rdma_rust_ib_dma_unmap_sg(struct ib_device *dev, struct scatterlist *sg, int count,
			       enum dma_data_direction dir)
{
	ib_dma_unmap_sg(dev, sg, count, dir);
}

void rdma_rust_sg_set_buf(struct scatterlist *sg, const void *start, unsigned int len)
{
	sg_set_buf(sg, start, len);
}

void rdma_rust_sg_set_page(struct scatterlist *sg, struct page *page, unsigned int len,
			   unsigned int offset)
{
	sg_set_page(sg, page, len, offset);
}

void rdma_rust_sg_mark_end(struct scatterlist *sg)
{
	sg_mark_end(sg);
}
