// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros that bindings/block needs, as symbols. */

#include "block.h"

void *rdma_rust_bvec_virt(struct bio_vec *bvec)
{
	return bvec_virt(bvec);
}

struct request *rdma_rust_rq_list_pop(struct rq_list *list)
{
	return rq_list_pop(list);
}

enum mq_rq_state rdma_rust_blk_mq_rq_state(struct request *request)
{
	return blk_mq_rq_state(request);
}

sector_t rdma_rust_blk_rq_pos(const struct request *request)
{
	return blk_rq_pos(request);
}

unsigned int rdma_rust_blk_rq_bytes(const struct request *request)
{
	return blk_rq_bytes(request);
}

void rdma_rust_percpu_ref_get(struct percpu_ref *ref)
{
	percpu_ref_get(ref);
}

void rdma_rust_percpu_ref_put(struct percpu_ref *ref)
{
	percpu_ref_put(ref);
}

void rdma_rust_disk_set_strict_limit(struct gendisk *disk)
{
	set_mask_bits(&disk->bdi->capabilities, 0, BDI_CAP_STRICTLIMIT);
}

unsigned int rdma_rust_disk_openers(struct gendisk *disk)
{
	return disk_openers(disk);
}

struct kobject *rdma_rust_disk_kobj(struct gendisk *disk)
{
	return &disk_to_dev(disk)->kobj;
}

bool rdma_rust_disk_trylock_opens(struct gendisk *disk)
{
	return mutex_trylock(&disk->open_mutex);
}

void rdma_rust_disk_lock_opens(struct gendisk *disk)
{
	mutex_lock(&disk->open_mutex);
}

void rdma_rust_disk_unlock_opens(struct gendisk *disk)
{
	mutex_unlock(&disk->open_mutex);
}

sector_t rdma_rust_get_capacity(struct gendisk *disk)
{
	return get_capacity(disk);
}

void rdma_rust_set_geometry(struct hd_geometry *geo, u8 heads, u8 sectors, u16 cylinders)
{
	*geo = (struct hd_geometry){ heads, sectors, cylinders, geo->start };
}

dev_t rdma_rust_disk_devt(struct gendisk *disk)
{
	return disk_devt(disk);
}

sector_t rdma_rust_bdev_nr_sectors(struct block_device *bdev)
{
	return bdev_nr_sectors(bdev);
}

sector_t rdma_rust_get_start_sect(struct block_device *bdev)
{
	return get_start_sect(bdev);
}

struct queue_limits *rdma_rust_bdev_limits(struct block_device *bdev)
{
	return bdev_limits(bdev);
}

bool rdma_rust_bdev_write_cache(struct block_device *bdev)
{
	return bdev_write_cache(bdev);
}

bool rdma_rust_bdev_nowait(struct block_device *bdev)
{
	return bdev_nowait(bdev);
}

bool rdma_rust_bdev_read_only(struct block_device *bdev)
{
	return bdev_read_only(bdev);
}

unsigned long rdma_rust_bdev_stat_sectors(struct block_device *bdev, enum stat_group group)
{
	return part_stat_read(bdev, sectors[group]);
}

bool rdma_rust_file_is_dirty(struct file *file)
{
	return mapping_tagged(file->f_mapping, PAGECACHE_TAG_DIRTY);
}

struct workqueue_struct *rdma_rust_alloc_reclaim_queue(const char *name)
{
	return alloc_workqueue("%s", WQ_MEM_RECLAIM | WQ_UNBOUND, WQ_MAX_ACTIVE, name);
}

bool rdma_rust_bio_work_queue(struct workqueue_struct *queue, struct work_struct *work)
{
	return queue_work(queue, work);
}

void rdma_rust_bio_work_init(struct work_struct *work, work_func_t func)
{
	INIT_WORK(work, func);
}

int rdma_rust_bdev_name(struct block_device *bdev, char *buf, size_t size)
{
	return scnprintf(buf, size, "%pg", bdev);
}

long rdma_rust_from_initial_root(long (*fn)(void *), void *arg)
{
	return call_from_initial_root(fn, arg);
}
