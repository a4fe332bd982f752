//! Each of the client's examples runs, twice, and prints what it says that it will.

use keelq_chaos::PATIENCE;
use keelq_chaos::cluster::{Cluster, built};
use tokio::process::Command;

async fn prints(example: &str, expected: &str) {
    let cluster = Cluster::start(1).await.unwrap();
    for _ in 0..2 {
        let mut command = Command::new(built(&format!("examples/{example}")).unwrap());
        let output = command.env("KEELQ_URL", cluster.nodes[0].url()).kill_on_drop(true).output();
        let output = tokio::time::timeout(PATIENCE, output).await.unwrap().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}

#[tokio::test]
async fn work_queue() {
    prints("work_queue", "done: urgent, try 1\nfailed: flaky, try 1\ndone: routine, try 1\ndone: flaky, try 2\n").await;
}

#[tokio::test]
async fn order_pipeline() {
    prints("order_pipeline", "invoice for order 1: 30\ninvoice for order 2: 45\n").await;
}

#[tokio::test]
async fn publish_subscribe() {
    prints("publish_subscribe", "audit: 20 from eu, 900 from us\neurope: 20 from eu\nfraud: 900 from us\n").await;
}

#[tokio::test]
async fn request_reply() {
    prints("request_reply", "3 squared is 9\n12 squared is 144\n").await;
}

#[tokio::test]
async fn repair_exceptions() {
    let expected = "ada.example.com was rejected: no @ in the address\nredrove 1\n\
                    sent to ada@example.com\nsent to bob@example.com\n";
    prints("repair_exceptions", expected).await;
}
