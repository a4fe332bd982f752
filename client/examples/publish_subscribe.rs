//! Publish and subscribe: each subscriber gets the payments that meet its rule.
//!
//! With `make dev` running: `cargo run --example publish_subscribe`.

use keelq_client::api::{QueueOptions, SubscriberOptions};
use keelq_client::{Client, Message, Result};
use serde_json::{Value, json};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("KEELQ_URL").unwrap_or("http://127.0.0.1:7420".into());
    let client = Client::connect(url.split(',')).await?;
    let payments = client.queue("example.payments");
    payments.create(QueueOptions::default().multiple_consumers(true)).await?;
    payments.subscribe("audit", SubscriberOptions::default()).await?;
    payments.subscribe("europe", SubscriberOptions::default().rule("headers.region = 'eu'")).await?;
    payments.subscribe("fraud", SubscriberOptions::default().rule("payload.amount > 500")).await?;

    for (amount, region) in [(20, "eu"), (900, "us")] {
        let payment = json!({ "amount": amount, "note": format!("{amount} from {region}") });
        payments.enqueue(Message::json(&payment)?.header("region", region)).await?;
    }

    for name in ["audit", "europe", "fraud"] {
        let mut notes = Vec::new();
        for payment in payments.dequeue().consumer(name).max(10).await?.messages {
            notes.extend(payment.json::<Value>()?["note"].as_str().map(str::to_owned));
            client.ack(payment.receipt).await?;
        }
        println!("{name}: {}", notes.join(", "));
    }
    Ok(())
}
