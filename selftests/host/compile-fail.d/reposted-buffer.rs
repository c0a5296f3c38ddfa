// SPDX-License-Identifier: GPL-2.0

//! E0521: a received message cannot be kept until its buffer is posted again

use rdma::{Completion, Failure, Handler, Received, Tag};

pub struct Case {
    copy: fn(&[u8]),
    keep: fn(&'static [u8]),
}

impl Handler for Case {
    type State = ();

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        #[cfg(not(broken))]
        (completion.handler().copy)(message.data);
        #[cfg(broken)]
        (completion.handler().keep)(message.data);
    }

    fn sent(_: &Completion<'_, Self>, _: Option<Tag>) {}

    fn failed(&self, _: Failure) {}
}
