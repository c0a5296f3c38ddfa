/* SPDX-License-Identifier: GPL-2.0 */
/* The events of rtrs_client. Documentation/reference/tracing.md describes them. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM rtrs_clt

#if !defined(RDMA_RUST_TRACE_RTRS_CLT) || defined(TRACE_HEADER_MULTI_READ)
#define RDMA_RUST_TRACE_RTRS_CLT

#include <linux/tracepoint.h>

/* Filters compare these numbers, so they are those of the C module. */
#define RTRS_CLT_CONNECTING	0
#define RTRS_CLT_RECONNECTING	2
#define RTRS_CLT_CONNECTED	3
#define RTRS_CLT_CLOSING	4
#define RTRS_CLT_CLOSED		5
#define RTRS_CLT_DEAD		6

#define RTRS_CLT_PATH_PROTO \
	TP_PROTO(const char *session, const char *sessname, u32 state, int reconnect_attempts, \
		 int max_reconnect_attempts, int fail_cnt, int success_cnt)
#define RTRS_CLT_PATH_ARGS \
	TP_ARGS(session, sessname, state, reconnect_attempts, max_reconnect_attempts, fail_cnt, \
		success_cnt)

DECLARE_EVENT_CLASS(rtrs_clt_path, RTRS_CLT_PATH_PROTO, RTRS_CLT_PATH_ARGS,
	TP_STRUCT__entry(
		__string(session, session)
		__string(sessname, sessname)
		__field(int, state)
		__field(int, reconnect_attempts)
		__field(int, max_reconnect_attempts)
		__field(int, fail_cnt)
		__field(int, success_cnt)
	),
	TP_fast_assign(
		__assign_str(session);
		__assign_str(sessname);
		__entry->state = state;
		__entry->reconnect_attempts = reconnect_attempts;
		__entry->max_reconnect_attempts = max_reconnect_attempts;
		__entry->fail_cnt = fail_cnt;
		__entry->success_cnt = success_cnt;
	),
	TP_printk("session=%s sessname=%s state=%s reconnect_attempts=%d max_reconnect_attempts=%d fail_cnt=%d success_cnt=%d",
		  __get_str(session), __get_str(sessname),
		  __print_symbolic(__entry->state,
				   { RTRS_CLT_CONNECTING, "CONNECTING" },
				   { RTRS_CLT_RECONNECTING, "RECONNECTING" },
				   { RTRS_CLT_CONNECTED, "CONNECTED" },
				   { RTRS_CLT_CLOSING, "CLOSING" },
				   { RTRS_CLT_CLOSED, "CLOSED" },
				   { RTRS_CLT_DEAD, "DEAD" }),
		  __entry->reconnect_attempts, __entry->max_reconnect_attempts,
		  __entry->fail_cnt, __entry->success_cnt)
);

DEFINE_EVENT(rtrs_clt_path, rtrs_rdma_error_recovery, RTRS_CLT_PATH_PROTO, RTRS_CLT_PATH_ARGS);
DEFINE_EVENT(rtrs_clt_path, rtrs_clt_reconnect_work, RTRS_CLT_PATH_PROTO, RTRS_CLT_PATH_ARGS);
DEFINE_EVENT(rtrs_clt_path, rtrs_clt_close_conns, RTRS_CLT_PATH_PROTO, RTRS_CLT_PATH_ARGS);

TRACE_EVENT(rtrs_clt_submit,
	TP_PROTO(const char *session, const char *sessname, u32 msg_id, u32 cid, bool write,
		 u32 datalen, u32 usrlen, bool resent),
	TP_ARGS(session, sessname, msg_id, cid, write, datalen, usrlen, resent),
	TP_STRUCT__entry(
		__string(session, session)
		__string(sessname, sessname)
		__field(u32, msg_id)
		__field(u32, cid)
		__field(u32, datalen)
		__field(u32, usrlen)
		__field(u8, dir)
		__field(bool, resent)
	),
	TP_fast_assign(
		__assign_str(session);
		__assign_str(sessname);
		__entry->msg_id = msg_id;
		__entry->cid = cid;
		__entry->datalen = datalen;
		__entry->usrlen = usrlen;
		__entry->dir = write;
		__entry->resent = resent;
	),
	TP_printk("session=%s sessname=%s msg_id=%u cid=%u dir=%s datalen=%u usrlen=%u resent=%d",
		  __get_str(session), __get_str(sessname), __entry->msg_id, __entry->cid,
		  __entry->dir ? "WRITE" : "READ", __entry->datalen, __entry->usrlen,
		  __entry->resent)
);

TRACE_EVENT(rtrs_clt_complete,
	TP_PROTO(const char *session, const char *sessname, u32 msg_id, int errno),
	TP_ARGS(session, sessname, msg_id, errno),
	TP_STRUCT__entry(
		__string(session, session)
		__string(sessname, sessname)
		__field(u32, msg_id)
		__field(int, errno)
	),
	TP_fast_assign(
		__assign_str(session);
		__assign_str(sessname);
		__entry->msg_id = msg_id;
		__entry->errno = errno;
	),
	TP_printk("session=%s sessname=%s msg_id=%u errno=%d",
		  __get_str(session), __get_str(sessname), __entry->msg_id, __entry->errno)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#include <trace/define_trace.h>
