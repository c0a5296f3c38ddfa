// SPDX-License-Identifier: GPL-2.0

//! What a session tells its user.

use base::prelude::*;

/// What a session tells its user. Nothing is called once the session has been dropped.
pub trait Events: Send + Sync {
    /// [`Transport::epoch`](crate::Transport::epoch) has changed. If it has ended, this comes
    /// before its requests fail.
    ///
    /// Runs in process context, and must not wait for the session: wake a worker instead.
    fn connectivity_changed(&self);

    /// A request that was refused as busy may fit now. Runs in any context.
    fn room(&self);

    /// The server has news of the session, or a path that may have carried some was lost while
    /// others live. Runs in any context, and must not sleep.
    fn noticed(&self) {}
}

/// Reaches the user from any context. It is emptied when the session closes, since the user may
/// well hold what holds this.
pub(crate) type Notifier = Arc<Rcu<Arc<dyn Events>>>;
