//! `make demo`: an order pipeline on three real nodes, whose leader is killed half-way.

use anyhow::{Result, ensure};
use keelq_chaos::cluster::Cluster;
use keelq_chaos::pipeline::{Count, Pipeline};

const HALF: usize = 1_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!("Starting three nodes.");
    let mut cluster = Cluster::start(3).await?;
    println!("Sending orders. Workers take each order and enqueue its invoice, in one transaction.");
    let mut pipeline = Pipeline::start(cluster.client()?).await?;
    pipeline.advance(HALF).await?;

    let leader = cluster.leader().await?;
    println!("Killing the leader, {}, with SIGKILL.", cluster.nodes[leader].name);
    pipeline.longest_pause();
    cluster.kill(&[leader]).await?;
    pipeline.advance(HALF).await?;
    let pause = pipeline.longest_pause();
    println!("{} has taken over.\n", cluster.nodes[cluster.leader().await?].name);

    let count @ Count { sent, arrived, lost, duplicated } = pipeline.finish().await?;
    println!("sent        {sent}\narrived     {arrived}\nlost        {lost}\nduplicated  {duplicated}");
    println!("pause       {} ms", pause.as_millis());
    ensure!(count.is_sound(), "not every order has exactly one invoice");
    Ok(())
}
