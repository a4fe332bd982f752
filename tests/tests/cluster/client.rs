//! What the Rust client promises beyond the API.

use keelq_chaos::eventually;
use keelq_client::api::TransactionState;
use keelq_client::{Client, ClientOptions, Error, Message};
use rustix::process::Signal;
use tokio::time::timeout;

use crate::*;

#[tokio::test]
async fn a_transaction_is_kept_alive_and_is_rolled_back_when_dropped() {
    let (_cluster, client, jobs) = with_jobs(1).await;
    let txn = client.begin_with_timeout(2 * SECOND).await.unwrap();
    jobs.enqueue(Message::text("never seen")).within(&txn).await.unwrap();
    // This wait is longer than the timeout, and the client spans the empty replies that it gets.
    assert!(jobs.dequeue().within(&txn).correlation("none").wait(5 * SECOND).await.unwrap().is_none());
    assert_eq!(txn.info().await.unwrap().state, TransactionState::Open);

    let watched = client.transaction(txn.id());
    drop(txn);
    let has_ended = async || watched.info().await.ok().filter(|txn| txn.state != TransactionState::Open);
    assert_eq!(eventually("it has ended", has_ended).await.unwrap().state, TransactionState::RolledBack);
    assert!(drain(&jobs).await.is_empty());
}

#[tokio::test]
async fn giving_up_says_whether_the_outcome_is_unknown_and_then_a_transaction_cannot_commit() {
    let (mut cluster, _, jobs) = with_jobs(1).await;
    let hasty = Client::new([cluster.nodes[0].url()], ClientOptions::default().patience(SECOND)).unwrap();
    let txn = hasty.begin().await.unwrap();
    cluster.signal(0, Signal::STOP).unwrap();
    let (alone, within) = tokio::join!(
        hasty.queue("jobs").enqueue(Message::text("once")).into_future(),
        hasty.queue("jobs").enqueue(Message::text("in doubt")).within(&txn).into_future()
    );
    cluster.signal(0, Signal::CONT).unwrap();

    assert!(within.unwrap_err().is_outcome_unknown());
    assert!(matches!(txn.commit().await, Err(Error::InDoubt)));
    let Err(Error::OutcomeUnknown { key, .. }) = alone else { panic!("{alone:?}") };
    jobs.enqueue(Message::text("once")).key(key).await.unwrap();
    assert_eq!(drain(&jobs).await, ["once"]);

    cluster.kill(&[0]).await.unwrap();
    let fresh = Client::new([cluster.nodes[0].url()], ClientOptions::default().patience(SECOND / 10)).unwrap();
    assert!(matches!(fresh.queue("jobs").enqueue(Message::text("x")).await, Err(Error::Unreachable(_))));
}

#[tokio::test]
async fn a_transaction_with_a_cancelled_call_cannot_commit() {
    let (_cluster, client, jobs) = with_jobs(1).await;
    let txn = client.begin().await.unwrap();
    timeout(SECOND / 10, jobs.dequeue().within(&txn)).await.unwrap_err();
    assert!(matches!(txn.commit().await, Err(Error::InDoubt)));
}

#[tokio::test]
async fn a_client_that_was_given_one_node_outlives_it() {
    let (mut cluster, ..) = with_jobs(3).await;
    let (_, follower) = roles(&cluster).await;
    let client = Client::connect([cluster.nodes[follower].url()]).await.unwrap();
    cluster.kill(&[follower]).await.unwrap();
    client.queue("jobs").enqueue(Message::text("job")).await.unwrap();
}
