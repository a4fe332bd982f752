//! Connections: those of clients, and those of followers that pass calls on. All but those of one other protocol are HTTP.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use futures_util::future::BoxFuture;
use hyper::server::conn::{http1, http2};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::env::net::{self, HyperExecutor, HyperIo, HyperTimer, TcpListener, TcpStream};
use crate::env::tls::{self, Tls};
use crate::env::{self, Executor};
use crate::gateway::{LINK_WINDOW_BYTES, STREAM_WINDOW_BYTES};
use crate::options::Options;

/// How long a follower's HTTP/1.1 link may be idle. The follower itself closes it after 20 s.
const FOLLOWER_IDLE: Duration = Duration::from_secs(30);
/// What a connection buffers, and so the most that a request's headers may take.
const BUFFER_BYTES: usize = 128 << 10;
/// What is read to tell a connection's protocol. It holds a usual request's headers, since hyper doubles its buffer of 8 KiB
/// if it gets them in two reads, and a blocked call then keeps that buffer.
const FIRST_READ_BYTES: usize = 1 << 10;

/// A client's socket, or a follower's link.
pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Connection for T {}

/// A client's socket, whose first bytes have been looked at and are still to be read.
pub type Socket = BufReader<tls::Stream>;

/// A protocol that shares the client port with HTTP.
pub struct OtherProtocol {
    /// What its connections start with. No HTTP method that keelq has starts with the first of them.
    pub first_bytes: &'static [u8],
    pub serve: Box<dyn Fn(Socket) -> BoxFuture<'static, ()> + Send + Sync>,
}

/// The log is told when new connections have had to wait for this long.
const FULL: Duration = Duration::from_secs(1);

/// Which port a request came in by. Each request has it as an extension.
#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Client,
    Peer,
}

pub struct Server {
    executor: Executor,
    tls: Option<Tls>,
    idle_timeout: Duration,
    stopping: CancellationToken,
    connections: TaskTracker,
    /// A permit for each connection.
    room: Arc<Semaphore>,
    for_clients: Router,
    for_followers: Router,
    other: OtherProtocol,
}

impl Server {
    /// It serves connections on `executor`, until `stopping`.
    pub fn new(
        router: Router,
        other: OtherProtocol,
        options: &Options,
        executor: Executor,
        stopping: CancellationToken,
    ) -> Self {
        let for_port = |port| router.clone().layer(Extension(port)).with_state(());
        Server {
            executor,
            tls: options.tls.clone(),
            idle_timeout: options.idle_timeout,
            stopping,
            connections: TaskTracker::new(),
            room: Arc::new(Semaphore::new(net::connection_limits().incoming)),
            for_clients: for_port(Port::Client),
            for_followers: for_port(Port::Peer),
            other,
        }
    }

    /// Takes clients until the node is stopping.
    pub async fn accept_clients(self: Arc<Self>, listener: TcpListener) {
        while let Some((stream, permit)) = self.stopping.run_until_cancelled(self.accept(&listener)).await {
            env::spawn(self.clone().serve_client(stream, permit));
        }
    }

    async fn serve_client(self: Arc<Self>, stream: TcpStream, permit: OwnedSemaphorePermit) {
        let Ok(stream) = tls::accept(self.tls.as_ref(), stream).await else { return };
        // Reads that are larger than its buffer go past it.
        let mut socket = BufReader::with_capacity(FIRST_READ_BYTES, stream);
        let Ok(Ok(first_bytes @ [_, ..])) = env::timeout(self.idle_timeout, socket.fill_buf()).await else { return };
        if first_bytes.starts_with(self.other.first_bytes) || self.other.first_bytes.starts_with(first_bytes) {
            self.connections.track_future((self.other.serve)(socket)).await;
        } else {
            self.serve_http1(socket, permit, self.for_clients.clone(), self.idle_timeout);
        }
    }

    /// The next connection, once there is room for it. Until then it waits in the kernel.
    async fn accept(&self, listener: &TcpListener) -> (TcpStream, OwnedSemaphorePermit) {
        let mut has_warned = false;
        loop {
            if let Ok(Ok(permit)) = env::timeout(FULL, self.room.clone().acquire_owned()).await {
                return (net::accept(listener).await, permit);
            }
            if !has_warned {
                let most = net::connection_limits().incoming;
                tracing::warn!("{most} connections are open, and new ones must wait; raise the limit on open files");
                has_warned = true;
            }
        }
    }

    /// Serves a follower's link. With no room it hangs up, and the follower tries again.
    pub fn serve_forwarded(&self, stream: impl Connection, is_multiplexed: bool) {
        let Ok(permit) = self.room.clone().try_acquire_owned() else { return };
        if is_multiplexed {
            self.serve_http2(stream, permit);
        } else {
            self.serve_http1(stream, permit, self.for_followers.clone(), FOLLOWER_IDLE);
        }
    }

    /// Waits, once the node is stopping, for the calls in hand to be answered.
    pub async fn drained(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    fn serve_http1(
        &self,
        stream: impl Connection,
        permit: OwnedSemaphorePermit,
        router: Router,
        idle_timeout: Duration,
    ) {
        let mut builder = http1::Builder::new();
        builder.timer(HyperTimer::new()).header_read_timeout(idle_timeout).max_buf_size(BUFFER_BYTES).writev(true);
        // When a client hangs up, hyper drops its call, which is how a blocked dequeue leaves its wait list.
        let connection = builder.serve_connection(HyperIo::new(stream), TowerToHyperService::new(router));
        self.run(connection, |connection| connection.graceful_shutdown(), permit);
    }

    /// The follower has admitted each of these calls, so hyper's limits for strangers would only break the link.
    fn serve_http2(&self, stream: impl Connection, permit: OwnedSemaphorePermit) {
        let mut builder = http2::Builder::new(HyperExecutor);
        builder
            .timer(HyperTimer::new())
            .max_concurrent_streams(None)
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
            .max_header_list_size(2 * BUFFER_BYTES as u32)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(LINK_WINDOW_BYTES);
        let service = TowerToHyperService::new(self.for_followers.clone());
        let connection = builder.serve_connection(HyperIo::new(stream), service);
        self.run(connection, |connection| connection.graceful_shutdown(), permit);
    }

    /// Runs a connection to its end. Once the node is stopping, `close` has it take no more calls.
    fn run<C: Future + Send + 'static>(&self, connection: C, close: fn(Pin<&mut C>), permit: OwnedSemaphorePermit) {
        let stopping = self.stopping.clone();
        self.executor.spawn(self.connections.track_future(async move {
            let mut connection = pin!(connection);
            if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
                close(connection.as_mut());
                connection.await;
            }
            drop(permit);
        }));
    }
}
