// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros that bindings/base needs, as symbols. */

#include "base.h"

unsigned int rdma_rust_num_online_cpus(void)
{
	return num_online_cpus();
}

void *rdma_rust_alloc_zeroed_pages_exact(size_t size)
{
	return alloc_pages_exact(size, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN | __GFP_RETRY_MAYFAIL);
}

unsigned int rdma_rust_memalloc_noio_save(void)
{
	return memalloc_noio_save();
}

void rdma_rust_memalloc_noio_restore(unsigned int flags)
{
	memalloc_noio_restore(flags);
}

unsigned long rdma_rust_get_free_pages(gfp_t gfp, unsigned int order)
{
	return __get_free_pages(gfp, order);
}

void rdma_rust_mm_account_reclaimed_pages(unsigned long pages)
{
	mm_account_reclaimed_pages(pages);
}

bool rdma_rust_current_runs(int (*function)(void *))
{
	return kthread_func(current) == function;
}

bool rdma_rust_task_is_killed(struct task_struct *task)
{
	return fatal_signal_pending(task);
}

void rdma_rust_init_waitqueue_head(struct wait_queue_head *queue)
{
	init_waitqueue_head(queue);
}

void rdma_rust_wake_up(struct wait_queue_head *queue)
{
	wake_up(queue);
}

long rdma_rust_take_flag_idle(struct wait_queue_head *queue, int *flag, long timeout)
{
	return wait_event_idle_timeout(*queue, xchg(flag, 0), timeout);
}

long rdma_rust_take_flag_killable(struct wait_queue_head *queue, int *flag, long timeout)
{
	return wait_event_killable_timeout(*queue, xchg(flag, 0), timeout);
}

long rdma_rust_await_change(struct wait_queue_head *queue, int *value, int seen, long timeout)
{
	return wait_event_killable_timeout(*queue, READ_ONCE(*value) != seen, timeout);
}

void rdma_rust_wait_entry_init(struct wait_queue_entry *entry, wait_queue_func_t function)
{
	init_waitqueue_func_entry(entry, function);
}

struct workqueue_struct *rdma_rust_alloc_unbound_queue(const char *name, int many)
{
	return alloc_workqueue("%s", WQ_UNBOUND, many, name);
}

struct workqueue_struct *rdma_rust_alloc_rescued_queue(const char *name)
{
	return alloc_workqueue("%s", WQ_UNBOUND | WQ_MEM_RECLAIM, 0, name);
}

/* Each of these two gives its work a lockdep class, so one kind may wait for the other. */

void rdma_rust_task_init(struct work_struct *work, work_func_t function)
{
	INIT_WORK(work, function);
}

void rdma_rust_service_init(struct delayed_work *work, work_func_t function)
{
	INIT_DELAYED_WORK(work, function);
}

bool rdma_rust_task_queue(struct workqueue_struct *queue, struct work_struct *work)
{
	return queue_work(queue, work);
}

bool rdma_rust_service_queue(struct workqueue_struct *queue, struct delayed_work *work, long delay)
{
	return queue_delayed_work(queue, work, delay);
}

bool rdma_rust_service_hasten(struct workqueue_struct *queue, struct delayed_work *work)
{
	return mod_delayed_work(queue, work, 0);
}

u64 rdma_rust_coarse_ms(void)
{
	return div_u64(get_jiffies_64() * MSEC_PER_SEC, HZ);
}

int rdma_rust_netdev_ifindex(const struct net_device *device)
{
	return READ_ONCE(device->ifindex);
}

void rdma_rust_wait_for_rcu_tasks(void)
{
	synchronize_rcu_tasks();
}

bool rdma_rust_owner_is_loading(struct module *module)
{
	return module && module_is_coming(module);
}

bool rdma_rust_owner_get(struct module *module)
{
	return try_module_get(module);
}

void rdma_rust_owner_put(struct module *module)
{
	module_put(module);
}

bool rdma_rust_kobject_is_removed(const struct kobject *kobj)
{
	return !kobj->sd || READ_ONCE(kobj->sd->flags) & KERNFS_REMOVING;
}

/* These three structures have anonymous members that depend on CONFIG_CFI. */

void rdma_rust_kobj_attribute_set(struct kobj_attribute *attr,
	ssize_t (*show)(struct kobject *, struct kobj_attribute *, char *),
	ssize_t (*store)(struct kobject *, struct kobj_attribute *, const char *, size_t))
{
	*attr = (struct kobj_attribute){ .show = show, .store = store };
}

void rdma_rust_device_attribute_set(struct device_attribute *attr,
	ssize_t (*show)(struct device *, struct device_attribute *, char *),
	ssize_t (*store)(struct device *, struct device_attribute *, const char *, size_t))
{
	*attr = (struct device_attribute){ .show = show, .store = store };
}

void rdma_rust_attribute_group_set(struct attribute_group *group, struct attribute **attrs)
{
	*group = (struct attribute_group){ .attrs = attrs };
}

struct key *rdma_rust_root_keyring_alloc(const char *name)
{
	return keyring_alloc(name, GLOBAL_ROOT_UID, GLOBAL_ROOT_GID, current_cred(),
			     KEY_USR_VIEW | KEY_USR_READ, KEY_ALLOC_NOT_IN_QUOTA, NULL, NULL);
}

struct key *rdma_rust_root_logon_key_alloc(const char *name)
{
	return key_alloc(&key_type_logon, name, GLOBAL_ROOT_UID, GLOBAL_ROOT_GID, current_cred(),
			 KEY_USR_VIEW, KEY_ALLOC_NOT_IN_QUOTA, NULL);
}

const struct user_key_payload *rdma_rust_key_payload(const struct key *key)
{
	return user_key_payload_rcu(key);
}

void rdma_rust_payload_hmac(const struct user_key_payload *key, const u8 *data, size_t len, u8 *mac)
{
	hmac_sha256_usingrawkey(key->data, key->datalen, data, len, mac);
}

int rdma_rust_crypto_memneq(const void *a, const void *b, size_t size)
{
	return crypto_memneq(a, b, size);
}

void rdma_rust_memzero_explicit(void *bytes, size_t size)
{
	memzero_explicit(bytes, size);
}

static DEFINE_PER_CPU(unsigned long[2], lock_nesting);

void *rdma_rust_lock_nesting(void)
{
	return raw_cpu_ptr(&lock_nesting);
}

void rdma_rust_lock_saving_irqs(spinlock_t *lock, unsigned long *flags)
{
	spin_lock_irqsave(lock, *flags);
}

bool rdma_rust_try_lock_saving_irqs(spinlock_t *lock, unsigned long *flags)
{
	return spin_trylock_irqsave(lock, *flags);
}

void rdma_rust_unlock_restoring_irqs(spinlock_t *lock, unsigned long flags)
{
	spin_unlock_irqrestore(lock, flags);
}
