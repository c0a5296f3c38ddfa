// SPDX-License-Identifier: GPL-2.0

//! The C types, with the fields that are used. `number` finds an object's state in the fabric.

use core::ffi::{c_int, c_void};

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type),*
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: Each field is made of numbers, raw pointers and optional functions.
                unsafe { core::mem::zeroed() }
            }
        }
    )+};
}

/// The values need only differ.
macro_rules! constants {
    ($($name:ident)+) => {
        #[repr(u32)]
        enum Constant { Zero, $($name),+ }
        $(pub(crate) const $name: u32 = Constant::$name as u32;)+
    };
}

pub(crate) type ib_qp_type = u32;
pub(crate) type ib_wr_opcode = u32;
pub(crate) type rdma_ucm_port_space = u32;
pub(crate) type __kernel_sockaddr_storage = [u64; 16];
pub(crate) type sockaddr = __kernel_sockaddr_storage;
pub(crate) type rdma_cm_event_handler =
    Option<unsafe extern "C" fn(*mut rdma_cm_id, *mut rdma_cm_event) -> c_int>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum dma_data_direction {
    DMA_BIDIRECTIONAL,
    DMA_TO_DEVICE,
    DMA_FROM_DEVICE,
}

#[derive(Clone, Copy)]
pub(crate) union rdma_cm_param {
    pub(crate) conn: rdma_conn_param,
}

structs! {
    scatterlist { address: u64, length: u32, dma_address: u64 }
    ib_device_attr {
        device_cap_flags: u64,
        kernel_cap_flags: u64,
        max_qp_wr: u32,
        max_cqe: u32,
        max_send_sge: u32,
        max_fast_reg_page_list_len: u32,
        max_qp_rd_atom: u32,
    }
    ib_device_ops { driver_id: u32 }
    device { machine: u8 }
    ib_device {
        name: [u8; 64],
        attrs: ib_device_attr,
        ops: ib_device_ops,
        num_comp_vectors: i32,
        dma_device: *mut device,
        machine: u8,
    }
    ib_pd { local_dma_lkey: u32 }
    ib_mr { rkey: u32, iova: u64 }
    ib_ah { number: usize }
    ib_cq { number: usize, cq_context: *mut c_void }
    ib_qp { number: usize }
    ib_cqe { done: Option<unsafe extern "C" fn(*mut ib_cq, *mut ib_wc)> }
    ib_wc {
        wr_cqe: *mut ib_cqe,
        status: u32,
        opcode: u32,
        byte_len: u32,
        imm_data: u32,
        with_imm: bool,
    }
    ib_sge { addr: u64, length: u32, lkey: u32 }
    ib_recv_wr { next: *mut ib_recv_wr, wr_cqe: *mut ib_cqe, sg_list: *mut ib_sge, num_sge: c_int }
    ib_send_ex { imm_data: u32, invalidate_rkey: u32 }
    ib_send_wr {
        next: *mut ib_send_wr,
        wr_cqe: *mut ib_cqe,
        sg_list: *mut ib_sge,
        num_sge: c_int,
        opcode: ib_wr_opcode,
        send_flags: c_int,
        ex: ib_send_ex,
    }
    ib_rdma_wr { wr: ib_send_wr, remote_addr: u64, rkey: u32 }
    ib_reg_wr { wr: ib_send_wr, mr: *mut ib_mr, key: u32, access: c_int }
    ib_ud_wr { wr: ib_send_wr, ah: *mut ib_ah, remote_qpn: u32, remote_qkey: u32, port_num: u32 }
    ib_event { event: u32 }
    ib_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        max_rdma_ctxs: u32,
    }
    ib_qp_init_attr {
        event_handler: Option<unsafe extern "C" fn(*mut ib_event, *mut c_void)>,
        qp_context: *mut c_void,
        send_cq: *mut ib_cq,
        recv_cq: *mut ib_cq,
        cap: ib_qp_cap,
        sq_sig_type: u32,
        qp_type: ib_qp_type,
        port_num: u32,
    }
    ib_qp_attr { qp_state: u32, port_num: u32 }
    rdma_addr { src_addr: sockaddr, dst_addr: sockaddr }
    rdma_route { addr: rdma_addr }
    rdma_cm_id {
        number: usize,
        device: *mut ib_device,
        context: *mut c_void,
        qp: *mut ib_qp,
        event_handler: rdma_cm_event_handler,
        route: rdma_route,
        qp_type: ib_qp_type,
        port_num: u32,
    }
    rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        retry_count: u8,
        rnr_retry_count: u8,
    }
    rdma_cm_event { event: u32, status: c_int, param: rdma_cm_param }
}

pub(crate) const AF_INET: u32 = 2;
pub(crate) const AF_INET6: u32 = 10;
pub(crate) const AF_IB: u32 = 27;
pub(crate) const ib_send_flags_IB_SEND_SIGNALED: u32 = 1 << 1;
pub(crate) const ib_send_flags_IB_SEND_INLINE: u32 = 1 << 3;
pub(crate) const ib_access_flags_IB_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
pub(crate) const ib_access_flags_IB_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub(crate) const ib_access_flags_IB_ACCESS_REMOTE_READ: u32 = 1 << 2;
pub(crate) const ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS: u32 = 1 << 21;
pub(crate) const ib_kernel_cap_flags_IBK_SG_GAPS_REG: u32 = 1 << 5;

constants! {
    ib_cm_rej_reason_IB_CM_REJ_CONSUMER_DEFINED
    ib_cm_rej_reason_IB_CM_REJ_INVALID_SERVICE_ID
    ib_cm_rej_reason_IB_CM_REJ_STALE_CONN
    ib_cm_rej_reason_IB_CM_REJ_TIMEOUT
    ib_event_type_IB_EVENT_COMM_EST
    ib_event_type_IB_EVENT_QP_ACCESS_ERR
    ib_event_type_IB_EVENT_QP_FATAL
    ib_event_type_IB_EVENT_QP_REQ_ERR
    ib_mr_type_IB_MR_TYPE_MEM_REG
    ib_mr_type_IB_MR_TYPE_SG_GAPS
    ib_poll_context_IB_POLL_DIRECT
    ib_poll_context_IB_POLL_SOFTIRQ
    ib_poll_context_IB_POLL_WORKQUEUE
    ib_qp_attr_mask_IB_QP_STATE
    ib_qp_state_IB_QPS_ERR
    ib_qp_type_IB_QPT_RC
    ib_qp_type_IB_QPT_UD
    ib_sig_type_IB_SIGNAL_REQ_WR
    ib_wc_opcode_IB_WC_RECV
    ib_wc_opcode_IB_WC_RECV_RDMA_WITH_IMM
    ib_wc_status_IB_WC_RETRY_EXC_ERR
    ib_wc_status_IB_WC_SUCCESS
    ib_wc_status_IB_WC_WR_FLUSH_ERR
    ib_wr_opcode_IB_WR_LOCAL_INV
    ib_wr_opcode_IB_WR_RDMA_WRITE
    ib_wr_opcode_IB_WR_RDMA_WRITE_WITH_IMM
    ib_wr_opcode_IB_WR_REG_MR
    ib_wr_opcode_IB_WR_SEND
    ib_wr_opcode_IB_WR_SEND_WITH_IMM
    rdma_cm_event_type_RDMA_CM_EVENT_ADDR_ERROR
    rdma_cm_event_type_RDMA_CM_EVENT_ADDR_RESOLVED
    rdma_cm_event_type_RDMA_CM_EVENT_CONNECT_REQUEST
    rdma_cm_event_type_RDMA_CM_EVENT_DEVICE_REMOVAL
    rdma_cm_event_type_RDMA_CM_EVENT_DISCONNECTED
    rdma_cm_event_type_RDMA_CM_EVENT_ESTABLISHED
    rdma_cm_event_type_RDMA_CM_EVENT_REJECTED
    rdma_cm_event_type_RDMA_CM_EVENT_ROUTE_ERROR
    rdma_cm_event_type_RDMA_CM_EVENT_ROUTE_RESOLVED
    rdma_cm_event_type_RDMA_CM_EVENT_TIMEWAIT_EXIT
    rdma_cm_event_type_RDMA_CM_EVENT_UNREACHABLE
    rdma_ucm_port_space_RDMA_PS_IB
    rdma_ucm_port_space_RDMA_PS_TCP
    rdma_ucm_port_space_RDMA_PS_UDP
}

pub(crate) fn set_send_cqe(request: &mut ib_send_wr, cqe: *mut ib_cqe) {
    request.wr_cqe = cqe;
}

pub(crate) fn set_recv_cqe(request: &mut ib_recv_wr, cqe: *mut ib_cqe) {
    request.wr_cqe = cqe;
}

pub(crate) fn completed_cqe(completion: &ib_wc) -> *mut ib_cqe {
    completion.wr_cqe
}

pub(crate) fn immediate(completion: &ib_wc) -> Option<u32> {
    (completion.with_imm).then_some(u32::from_be(completion.imm_data))
}

/// No peer here sends with an invalidation.
pub(crate) fn invalidated_key(_: &ib_wc) -> Option<u32> {
    None
}
