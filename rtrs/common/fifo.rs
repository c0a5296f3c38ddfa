// SPDX-License-Identifier: GPL-2.0

//! A queue of fixed size, for what waits its turn.

use base::prelude::*;

/// A first-in, first-out queue that never allocates after it is made.
pub struct Fifo<T> {
    /// Its length is a power of two.
    items: KVec<T>,
    head: usize,
    len: usize,
}

impl<T: Copy + Default> Fifo<T> {
    /// A queue with room for at least `capacity` items.
    pub fn new(capacity: usize) -> Result<Self> {
        let size = capacity.checked_next_power_of_two().ok_or(EINVAL)?;
        Ok(Self {
            items: KVec::from_elem(T::default(), size, GFP_KERNEL)?,
            head: 0,
            len: 0,
        })
    }

    /// Adds `item` at the back.
    #[inline]
    pub fn push(&mut self, item: T) -> Result {
        let size = self.items.len();
        if self.len == size {
            return Err(ENOSPC);
        }
        let back = self.head.wrapping_add(self.len) & size.wrapping_sub(1);
        *self.items.get_mut(back).ok_or(ENOSPC)? = item;
        self.len += 1;
        Ok(())
    }

    /// Whether it has no item.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The item at the front.
    #[inline]
    pub fn front(&self) -> Option<T> {
        match self.len {
            0 => None,
            _ => self.items.get(self.head).copied(),
        }
    }

    /// Removes the item at the front.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let item = self.front()?;
        self.head = self.head.wrapping_add(1) & self.items.len().wrapping_sub(1);
        self.len -= 1;
        Some(item)
    }
}
