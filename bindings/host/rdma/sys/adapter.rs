// SPDX-License-Identifier: GPL-2.0

//! Which kind of adapter each machine has. All of one machine's are alike.

use super::{
    bounce, leak,
    profiles::{Profile, UNUSABLE, USABLE},
    state,
    types::*,
};
use kernel::{note, sched, trace::count_silently};
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub(super) struct Adapter {
    pub(super) device: *mut ib_device,
    pub(super) profile: &'static Profile,
    /// Its lists are mapped through bounce buffers, as in a confidential guest.
    pub(super) bounces: bool,
}

state!(fn adapters() -> BTreeMap<u8, Adapter>);

impl Adapter {
    fn new(machine: u8, profile: &'static Profile, bounces: bool) -> Self {
        note!(
            "machine {machine} has {}; bounce buffers: {bounces}",
            profile.name
        );
        count_silently(format!("machines with {}", profile.name).leak());
        if bounces {
            count_silently("machines with bounce buffers");
        }
        let mut name = [0; 64];
        name[..4].copy_from_slice(b"sim0");
        let gaps = u32::from(profile.takes_gaps) * ib_kernel_cap_flags_IBK_SG_GAPS_REG;
        let device = leak(ib_device {
            name,
            attrs: ib_device_attr {
                device_cap_flags: ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS.into(),
                kernel_cap_flags: gaps.into(),
                max_qp_wr: profile.queue_entries,
                max_cqe: 1 << 20,
                max_send_sge: profile.send_segments,
                max_fast_reg_page_list_len: profile.region_pages,
                max_qp_rd_atom: 16,
            },
            ops: ib_device_ops {
                driver_id: profile.id,
            },
            num_comp_vectors: sched::cpus() as i32,
            dma_device: leak(device { machine }),
            machine,
        });
        Self {
            device,
            profile,
            bounces,
        }
    }
}

/// Gives `machine` the adapters of `driver`, while it has no connection. The seed picks otherwise.
pub fn install_adapters(machine: u8, driver: &str, bounces: bool) {
    let mut all = USABLE.iter().chain(&UNUSABLE);
    let profile = all.find(|it| it.name == driver).expect("a driver's name");
    adapters(|all| all.insert(machine, Adapter::new(machine, profile, bounces)));
}

pub(super) fn of(machine: u8) -> Adapter {
    let pick = || {
        let profile = &USABLE[sched::below(USABLE.len() as u64) as usize];
        Adapter::new(machine, profile, sched::one_in(4))
    };
    adapters(|all| *all.entry(machine).or_insert_with(pick))
}

/// That of the present task's machine.
pub(super) fn own() -> Adapter {
    of(sched::host().machine)
}

pub(crate) unsafe fn rdma_protocol_iwarp(device: *mut ib_device, _port: u32) -> bool {
    // SAFETY: It is never freed.
    of(unsafe { (*device).machine }).profile.is_iwarp
}

pub(crate) unsafe fn dma_max_mapping_size(device: *mut device) -> usize {
    // SAFETY: It is never freed.
    match of(unsafe { (*device).machine }).bounces {
        true => bounce::LONGEST,
        false => usize::MAX,
    }
}
