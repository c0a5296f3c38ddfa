/* SPDX-License-Identifier: GPL-2.0 */
/* The events of rtrs_server. Documentation/reference/tracing.md describes them. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM rtrs_srv

#if !defined(RDMA_RUST_TRACE_RTRS_SRV) || defined(TRACE_HEADER_MULTI_READ)
#define RDMA_RUST_TRACE_RTRS_SRV

#include <linux/tracepoint.h>

/* Filters compare these numbers, so they are those of the C module. */
#define RTRS_SRV_CONNECTED	1
#define RTRS_SRV_CLOSING	2

TRACE_EVENT(send_io_resp_imm,
	TP_PROTO(const char *session, const char *sessname, u32 state, u32 msg_id, bool write,
		 bool always_invalidate, int errno),
	TP_ARGS(session, sessname, state, msg_id, write, always_invalidate, errno),
	TP_STRUCT__entry(
		__string(session, session)
		__string(sessname, sessname)
		__field(int, state)
		__field(u32, msg_id)
		__field(int, errno)
		__field(u8, dir)
		__field(bool, always_invalidate)
	),
	TP_fast_assign(
		__assign_str(session);
		__assign_str(sessname);
		__entry->state = state;
		__entry->msg_id = msg_id;
		__entry->errno = errno;
		__entry->dir = write;
		__entry->always_invalidate = always_invalidate;
	),
	TP_printk("session=%s sessname=%s state=%s msg_id=%u dir=%s always_invalidate=%d errno=%d",
		  __get_str(session), __get_str(sessname),
		  __entry->state == RTRS_SRV_CONNECTED ? "CONNECTED" : "CLOSING",
		  __entry->msg_id, __entry->dir ? "WRITE" : "READ", __entry->always_invalidate,
		  __entry->errno)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#include <trace/define_trace.h>
