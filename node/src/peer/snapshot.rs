//! Sending and receiving a snapshot: any size, in bounded memory, given up on only when it stalls.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use keelq_raft_store::format::StoredVote;
use keelq_raft_store::{Snapshot, SnapshotMeta, Vote, archive};
use tokio::time::sleep;
use tokio_util::io::StreamReader;

use super::link::{Link, LinkError, within};
use super::network::Peer;
use super::wire::Purpose;
use crate::node::Node;

const STALL: Duration = Duration::from_secs(15);
const INSTALL: Duration = Duration::from_secs(120);
const REDIAL: Duration = Duration::from_millis(250);

/// Returns the receiver's vote.
pub async fn send(peer: &Peer, vote: Vote, Snapshot { meta, snapshot }: Snapshot) -> Result<Vote, LinkError> {
    let probe = || peer.dialer.dial(peer.id, &peer.address, Purpose::Status);
    if let Err(error) = probe().await {
        // openraft makes a new checkpoint for each try, so the next one waits until it can be used.
        drop(snapshot);
        while probe().await.is_err() {
            sleep(REDIAL).await;
        }
        return Err(error);
    }
    // Files are sent as they are, so damage in them would spread. Reading them through finds it.
    snapshot.hash().await.map_err(|fault| peer.alarm.raise(fault))?;
    let (last, membership) = (meta.last_log_id.map(Into::into), (&meta.last_membership).into());
    let purpose = Purpose::Snapshot { vote: vote.into(), last, membership };
    let mut link = peer.dialer.dial(peer.id, &peer.address, purpose).await?;
    let (length, chunks) = archive::pack(snapshot).await?;
    tracing::info!("sending a snapshot of {length} bytes to {}", peer.address);
    let mut chunks = pin!(chunks);
    while let Some(chunk) = chunks.try_next().await? {
        within(STALL, link.writer.write(&chunk)).await?;
    }
    within(STALL, link.writer.write(&Bytes::new())).await?;
    within(INSTALL, link.reader.read::<StoredVote>()).await.map(Vote::from)
}

pub async fn receive(node: &Node, link: Link, vote: Vote, meta: SnapshotMeta) -> Result<(), LinkError> {
    let Link { reader, mut writer } = link;
    let chunks = stream::try_unfold(reader, |mut reader| async {
        let chunk: Bytes = within(STALL, reader.read()).await.map_err(io::Error::other)?;
        io::Result::Ok((!chunk.is_empty()).then_some((chunk, reader)))
    });
    let snapshot = node.machine.reserve_checkpoint().map_err(io::Error::other)?;
    if let Err(error) = archive::unpack(StreamReader::new(pin!(chunks)), &snapshot).await {
        tracing::warn!("could not receive a snapshot: {error}");
        return Err(io::Error::other(error).into());
    }
    let index = meta.last_log_id.map_or(0, |id| id.index());
    let response =
        node.raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await.map_err(io::Error::other)?;
    tracing::info!("received a snapshot up to log index {index}");
    writer.write(&StoredVote::from(response.vote)).await
}
