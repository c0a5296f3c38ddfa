// SPDX-License-Identifier: GPL-2.0

//! What a build without `SELFTESTS=1` has in place of `strict.rs`. It compiles to nothing.

use crate::{direction::Direction, limits::Limits};
use base::pages::Pages;
use core::ops::Range;
use kernel::{prelude::*, sync::Arc};

pub(crate) fn lower(limits: Limits) -> Limits {
    limits
}

pub(crate) fn bounces() -> bool {
    false
}

#[derive(Clone)]
pub(crate) enum Bounce {}

impl Bounce {
    pub(crate) fn new(_: usize) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(crate) fn copy(&self) -> &Arc<Pages> {
        match *self {}
    }

    pub(crate) fn to_cpu(&self, _: &Pages, _: Range<usize>, _: Direction) -> Result {
        match *self {}
    }

    pub(crate) fn to_adapter(&self, _: &Pages, _: Range<usize>, _: Direction) -> Result {
        match *self {}
    }
}
