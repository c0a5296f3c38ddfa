// SPDX-License-Identifier: GPL-2.0

//! Ordered maps, each of whose nodes is an allocation that can fail.

use crate::{
    alloc::{self, Flags},
    error::Result,
};
use core::{marker::PhantomData, ops::Bound};
use std::collections::BTreeMap;

pub struct RBTree<K, V>(BTreeMap<K, V>);

pub struct RBTreeNode<K, V>(K, V);

pub struct RBTreeNodeReservation<K, V>(PhantomData<(K, V)>);

impl<K, V> RBTreeNodeReservation<K, V> {
    pub fn new(_: Flags) -> Result<Self> {
        alloc::attempt()?;
        Ok(Self(PhantomData))
    }

    pub fn into_node(self, key: K, value: V) -> RBTreeNode<K, V> {
        RBTreeNode(key, value)
    }
}

impl<K, V> Default for RBTree<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V> RBTree<K, V> {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn insert(&mut self, RBTreeNode(key, value): RBTreeNode<K, V>) -> Option<V> {
        self.0.insert(key, value)
    }

    pub fn try_create_and_insert(&mut self, key: K, value: V, flags: Flags) -> Result<Option<V>> {
        Ok(self.insert(RBTreeNodeReservation::new(flags)?.into_node(key, value)))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.remove(key)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.0.get_mut(key)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.0.iter_mut()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.0.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut()
    }

    fn cursor(&self, from: Bound<&K>) -> Option<Cursor<'_, K, V>> {
        let current = self.0.range((from, Bound::Unbounded)).next()?;
        Some(Cursor(self, current))
    }

    pub fn cursor_back(&self) -> Option<Cursor<'_, K, V>> {
        Some(Cursor(self, self.0.last_key_value()?))
    }

    pub fn cursor_front(&self) -> Option<Cursor<'_, K, V>> {
        self.cursor(Bound::Unbounded)
    }

    pub fn cursor_front_mut(&mut self) -> Option<Cursor<'_, K, V>> {
        self.cursor(Bound::Unbounded)
    }

    pub fn cursor_lower_bound(&self, key: &K) -> Option<Cursor<'_, K, V>> {
        self.cursor(Bound::Included(key))
    }

    pub fn cursor_lower_bound_mut(&mut self, key: &K) -> Option<Cursor<'_, K, V>> {
        self.cursor_lower_bound(key)
    }
}

pub struct Cursor<'a, K, V>(&'a RBTree<K, V>, (&'a K, &'a V));

impl<K: Ord, V> Cursor<'_, K, V> {
    pub fn current(&self) -> (&K, &V) {
        self.1
    }

    pub fn peek_next(&self) -> Option<(&K, &V)> {
        Some(self.0.cursor(Bound::Excluded(self.1 .0))?.1)
    }

    pub fn move_next(self) -> Option<Self> {
        let Self(tree, (key, _)) = self;
        tree.cursor(Bound::Excluded(key))
    }
}
