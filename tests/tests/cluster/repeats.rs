//! A try that was held up never takes effect behind the back of its repeat.

use keelq_chaos::http;
use keelq_client::{Client, Message};
use rustix::process::Signal;
use serde_json::json;

use crate::waiting::{answer, poll};
use crate::*;

const DEQUEUE: &str = "/v1/queues/jobs/dequeue";

#[tokio::test]
async fn a_repeat_that_ends_empty_ends_the_first_try_too() {
    let (cluster, client, jobs) = with_jobs(1).await;
    let txn = client.begin().await.unwrap();
    let first = poll(&cluster, 0, Some("key"), json!({"txn": txn.id()})).await;
    let repeat = json!({"txn": txn.id(), "wait": 0}).to_string();
    let repeat = http::call(&cluster.nodes[0].url(), DEQUEUE, Some("key"), repeat).await.unwrap();
    jobs.enqueue(Message::text("job")).await.unwrap();

    assert_eq!([&repeat.body["messages"], &answer(first).await.body["messages"]], [&json!([]); 2]);
    txn.commit().await.unwrap();
    assert_eq!(drain(&jobs).await, ["job"]);
}

#[tokio::test]
async fn a_dequeue_that_a_paused_follower_passes_on_late_takes_nothing() {
    let (mut cluster, _, jobs) = with_jobs(3).await;
    let (leader, follower) = roles(&cluster).await;
    let urls = [follower, leader].map(|index| cluster.nodes[index].url());
    let client = Client::new(&urls, Default::default()).unwrap();
    cluster.signal(follower, Signal::STOP).unwrap();
    assert!(client.queue("jobs").dequeue().immediate().wait(NO_WAIT).key("key").await.unwrap().is_none());
    jobs.enqueue(Message::text("job")).await.unwrap();
    cluster.signal(follower, Signal::CONT).unwrap();

    // The follower may or may not notice that the first try's caller has hung up, so it is sent for it.
    let late = json!({"visibility": "immediate", "wait": 0}).to_string();
    assert_eq!(http::call(&urls[0], DEQUEUE, Some("key"), late).await.unwrap().body["messages"], json!([]));
    assert_eq!(drain(&jobs).await, ["job"]);
}

#[tokio::test]
async fn a_follower_that_stops_leaves_no_dequeue_behind_in_a_transaction() {
    let (mut cluster, client, jobs) = with_jobs(3).await;
    let (leader, follower) = roles(&cluster).await;
    let txn = client.begin().await.unwrap();
    let waiting = poll(&cluster, follower, None, json!({"txn": txn.id()})).await;
    // The leader learns late that the first try has been given up.
    cluster.network.slow(cluster.nodes[follower].ip, cluster.nodes[leader].ip, SECOND / 10);
    cluster.signal(follower, Signal::TERM).unwrap();
    assert_eq!(answer(waiting).await.body["messages"], json!([]));
    jobs.enqueue(Message::text("job")).await.unwrap();
    txn.commit().await.unwrap();
    assert_eq!(drain(&jobs).await, ["job"]);
}
