//! A worker that turns each order into an invoice, exactly once. Ctrl-C stops it.
use keelq_client::{Client, Message, Result, Verdict};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("KEELQ_URL").unwrap_or("http://127.0.0.1:7420".into());
    let orders = Client::connect(url.split(',')).await?.queue("orders");
    let worker = orders.work(32, async |order| {
        let invoice = Message::text(format!("invoice for {}", order.text()));
        Ok(Verdict::pass_on("invoices", [invoice]))
    });
    worker.until(tokio::signal::ctrl_c()).await
}
