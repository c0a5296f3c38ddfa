/* SPDX-License-Identifier: GPL-2.0 */
/* The events of rnbd_server. Documentation/reference/tracing.md describes them. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM rnbd_srv

#if !defined(RDMA_RUST_TRACE_RNBD_SRV) || defined(TRACE_HEADER_MULTI_READ)
#define RDMA_RUST_TRACE_RNBD_SRV

#include <linux/tracepoint.h>

DECLARE_EVENT_CLASS(rnbd_srv_session,
	TP_PROTO(const char *sessname, u32 qdepth),
	TP_ARGS(sessname, qdepth),
	TP_STRUCT__entry(
		__string(sessname, sessname)
		__field(int, qdepth)
	),
	TP_fast_assign(
		__assign_str(sessname);
		__entry->qdepth = qdepth;
	),
	TP_printk("sessname=%s qdepth=%d", __get_str(sessname), __entry->qdepth)
);

DEFINE_EVENT(rnbd_srv_session, create_sess,
	TP_PROTO(const char *sessname, u32 qdepth), TP_ARGS(sessname, qdepth));
DEFINE_EVENT(rnbd_srv_session, destroy_sess,
	TP_PROTO(const char *sessname, u32 qdepth), TP_ARGS(sessname, qdepth));

TRACE_EVENT(process_msg_sess_info,
	TP_PROTO(const char *sessname, u8 proto_ver, u8 clt_ver, u8 srv_ver),
	TP_ARGS(sessname, proto_ver, clt_ver, srv_ver),
	TP_STRUCT__entry(
		__string(sessname, sessname)
		__field(u8, proto_ver)
		__field(u8, clt_ver)
		__field(u8, srv_ver)
	),
	TP_fast_assign(
		__assign_str(sessname);
		__entry->proto_ver = proto_ver;
		__entry->clt_ver = clt_ver;
		__entry->srv_ver = srv_ver;
	),
	TP_printk("sessname=%s proto_ver=%u clt_ver=%u srv_ver=%u",
		  __get_str(sessname), __entry->proto_ver, __entry->clt_ver, __entry->srv_ver)
);

TRACE_EVENT(process_msg_open,
	TP_PROTO(const char *sessname, const char *dev_name, u8 access_mode),
	TP_ARGS(sessname, dev_name, access_mode),
	TP_STRUCT__entry(
		__string(sessname, sessname)
		__string(dev_name, dev_name)
		__field(u8, access_mode)
	),
	TP_fast_assign(
		__assign_str(sessname);
		__assign_str(dev_name);
		__entry->access_mode = access_mode;
	),
	TP_printk("sessname=%s dev_name=%s access_mode=%s",
		  __get_str(sessname), __get_str(dev_name),
		  __print_symbolic(__entry->access_mode,
				   { 0, "RO" }, { 1, "RW" }, { 2, "MIGRATION" }))
);

TRACE_EVENT(process_msg_close,
	TP_PROTO(const char *sessname, u32 device_id),
	TP_ARGS(sessname, device_id),
	TP_STRUCT__entry(
		__string(sessname, sessname)
		__field(u32, device_id)
	),
	TP_fast_assign(
		__assign_str(sessname);
		__entry->device_id = device_id;
	),
	TP_printk("sessname=%s device_id=%u", __get_str(sessname), __entry->device_id)
);

TRACE_EVENT(process_rdma,
	TP_PROTO(const char *sessname, u32 msg_id, bool write, u8 ver, u32 device_id, u64 sector,
		 u32 bi_size, u32 flags, u16 ioprio, u32 datalen, u32 usrlen),
	TP_ARGS(sessname, msg_id, write, ver, device_id, sector, bi_size, flags, ioprio, datalen,
		usrlen),
	TP_STRUCT__entry(
		__string(sessname, sessname)
		__field(u32, msg_id)
		__field(u64, sector)
		__field(u32, device_id)
		__field(u32, bi_size)
		__field(u32, flags)
		__field(u32, datalen)
		__field(u32, usrlen)
		__field(u16, ioprio)
		__field(u8, dir)
		__field(u8, ver)
	),
	TP_fast_assign(
		__assign_str(sessname);
		__entry->msg_id = msg_id;
		__entry->sector = sector;
		__entry->device_id = device_id;
		__entry->bi_size = bi_size;
		__entry->flags = flags;
		__entry->datalen = datalen;
		__entry->usrlen = usrlen;
		__entry->ioprio = ioprio;
		__entry->dir = write;
		__entry->ver = ver;
	),
	TP_printk("sessname=%s msg_id=%u dir=%s ver=%u device_id=%u sector=%llu bi_size=%u flags=0x%x ioprio=%u datalen=%u usrlen=%u",
		  __get_str(sessname), __entry->msg_id, __entry->dir ? "WRITE" : "READ",
		  __entry->ver, __entry->device_id, __entry->sector, __entry->bi_size,
		  __entry->flags, __entry->ioprio, __entry->datalen, __entry->usrlen)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#include <trace/define_trace.h>
