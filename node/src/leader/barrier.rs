//! Linearizable reads, by Raft's ReadIndex.
//!
//! A leader may have been deposed without knowing it. Before it answers from its own state, a majority
//! must confirm that it still leads. All readers that are waiting share one such round.

use keelq_api::Problem;
use openraft::ReadPolicy;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::not_leading;
use crate::node::Raft;

pub struct Barrier(mpsc::UnboundedSender<oneshot::Sender<()>>);

impl Barrier {
    pub fn start(raft: Raft, ended: CancellationToken) -> Self {
        let (sender, mut waiting) = mpsc::unbounded_channel::<oneshot::Sender<()>>();
        tokio::spawn(ended.run_until_cancelled_owned(async move {
            // Those who come during a round wait for the next: it may have begun before their call did.
            let mut readers = Vec::new();
            while waiting.recv_many(&mut readers, usize::MAX).await > 0 {
                let is_leading = raft.ensure_linearizable(ReadPolicy::ReadIndex).await.is_ok();
                for reader in readers.drain(..).filter(|_| is_leading) {
                    reader.send(()).ok();
                }
            }
        }));
        Barrier(sender)
    }

    /// Returns once the state here includes all that was confirmed, anywhere, before this was called.
    pub async fn pass(&self) -> Result<(), Problem> {
        let (reader, passed) = oneshot::channel();
        self.0.send(reader).map_err(|_| not_leading())?;
        passed.await.map_err(|_| not_leading())
    }
}
