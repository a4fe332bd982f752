//! The HTTP front door: connections, for clients and for followers that pass calls on.

mod admission;
mod dispatch;
mod extract;
mod forward;
mod routes;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::TaskTracker;

use crate::node::Node;
use crate::socket::accept;
use dispatch::{Dispatcher, Origin};

/// A connection is closed if no request has begun and finished its headers within this time.
const IDLE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Door {
    node: Arc<Node>,
    connections: TaskTracker,
    for_clients: Router,
    for_followers: Router,
}

impl Door {
    pub fn new(node: Arc<Node>) -> Self {
        let router = routes::router(Arc::new(Dispatcher::new(node.clone())));
        let [for_clients, for_followers] =
            [Origin::Client, Origin::Follower].map(|origin| router.clone().layer(Extension(origin)).with_state(()));
        Door { node, connections: TaskTracker::new(), for_clients, for_followers }
    }

    /// Takes clients until the node is stopping.
    pub fn open(&self, listener: TcpListener) {
        let door = self.clone();
        self.node.front.spawn(async move {
            while let Some(stream) = door.node.stopping.run_until_cancelled(accept(&listener)).await {
                door.serve(stream, door.for_clients.clone());
            }
        });
    }

    pub fn take_forwarded(&self, stream: TcpStream) -> io::Result<()> {
        let (stream, _on_own_runtime) = (stream.into_std()?, self.node.front.enter());
        self.serve(TcpStream::from_std(stream)?, self.for_followers.clone());
        Ok(())
    }

    /// Waits, once the node is stopping, for the calls in hand to be answered.
    pub async fn drained(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    fn serve(&self, stream: TcpStream, router: Router) {
        let stopping = self.node.stopping.clone();
        self.connections.spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(IDLE);
            // When a client hangs up, hyper drops its call, which is how a waiter leaves its line.
            let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
            if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
        });
    }
}
