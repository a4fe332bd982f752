//! Bounds the memory that calls take: their bodies on the way in, and their replies on the way out.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use keelq_api::{Code, Problem, limits};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout, timeout_at};

/// Small calls have a budget of their own, so that no upload can keep an ack or an extend out.
const SMALL_BYTES: usize = 64 << 10;
/// A body of this size takes no share of a budget. Its connection takes more than that.
const FREE_BYTES: usize = 4 << 10;
/// For each of those two. A request takes a few times its size in memory on its way to the log.
const BUDGET_BYTES: usize = 2 * limits::REQUEST_BYTES;
/// Large replies that their callers have not read yet. Past this, no call that may make one is let in.
const UNREAD_BYTES: usize = 4 * limits::REQUEST_BYTES;
/// How long a request waits for its share before it is told that the node is overloaded.
const WAIT: Duration = Duration::from_secs(2);
/// A body may take this long, and a second more for each of these bytes that have come.
const PATIENCE: (Duration, usize) = (Duration::from_secs(10), 64 << 10);

pub struct Admission {
    small: Semaphore,
    large: Semaphore,
    lingering: Semaphore,
    unread: Arc<AtomicUsize>,
}

impl Default for Admission {
    fn default() -> Self {
        Admission {
            small: Semaphore::new(BUDGET_BYTES),
            large: Semaphore::new(BUDGET_BYTES),
            lingering: Semaphore::new(limits::REQUEST_BYTES),
            unread: Arc::default(),
        }
    }
}

impl Admission {
    /// A body, and its share of the budget, which is to be held until it has been answered.
    ///
    /// Calls that `linger` share a budget of their own: those that may wait for ever, and those whose caller is proven only by the body.
    pub async fn read(
        &self,
        headers: &HeaderMap,
        mut body: Body,
        lingers: bool,
    ) -> Result<(Bytes, SemaphorePermit<'_>), Problem> {
        let result = self.collect(&mut body, lingers).await;
        if result.is_err() {
            discard(headers, body).await;
        }
        result
    }

    async fn collect(&self, body: &mut Body, lingers: bool) -> Result<(Bytes, SemaphorePermit<'_>), Problem> {
        let declared = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
        let budget = match body.size_hint().exact() {
            _ if lingers => &self.lingering,
            Some(_) if declared <= SMALL_BYTES => &self.small,
            _ => &self.large,
        };
        let mut held = share(budget, 0, declared).await?;
        let (mut bytes, began) = (BytesMut::with_capacity(declared), Instant::now());
        let broken = || Code::Unavailable.because("the request's body stopped before its end; send it again");
        let deadline = |so_far: usize| began + PATIENCE.0 + Duration::from_secs((so_far / PATIENCE.1) as u64);
        while let Some(frame) = timeout_at(deadline(bytes.len()), body.frame()).await.map_err(|_| broken())? {
            let chunk = frame.map_err(|_| broken())?.into_data().unwrap_or_default();
            if bytes.len() + chunk.len() > held.num_permits() + FREE_BYTES {
                held.merge(share(budget, held.num_permits(), bytes.len() + chunk.len()).await?);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.freeze(), held))
    }

    /// Refuses a call that may have a large reply, while too many of those are unread.
    pub fn check_room_for_reply(&self) -> Result<(), Problem> {
        match self.unread.load(Relaxed) {
            ..=UNREAD_BYTES => Ok(()),
            _ => Err(Code::Overloaded.because("the node has too many replies that have not been read; slow down")),
        }
    }

    /// Counts a large reply until its last byte has left.
    pub async fn count(&self, response: Response) -> Response {
        if super::forward::is_stream(response.headers()) || response.body().size_hint().lower() <= SMALL_BYTES as u64 {
            return response;
        }
        let (parts, body) = response.into_parts();
        let bytes = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        self.unread.fetch_add(bytes.len(), Relaxed);
        Response::from_parts(parts, Bytes::from_owner(Unread(bytes, self.unread.clone())).into())
    }
}

/// Most clients read no reply until they have sent everything, unless they asked first.
pub async fn discard(headers: &HeaderMap, mut body: Body) {
    if !headers.contains_key(header::EXPECT) {
        timeout(WAIT, async { while let Some(Ok(_)) = body.frame().await {} }).await.ok();
    }
}

/// What a request that `has` some bytes of a budget must add to get to `needs`.
async fn share(budget: &Semaphore, has: usize, needs: usize) -> Result<SemaphorePermit<'_>, Problem> {
    if needs > limits::REQUEST_BYTES {
        let detail = format!("the request is over the limit of {} bytes; split it", limits::REQUEST_BYTES);
        return Err(Code::TooLarge.because(detail));
    }
    let share = timeout(WAIT, budget.acquire_many(needs.saturating_sub(has + FREE_BYTES) as u32))
        .await
        .ok()
        .and_then(Result::ok);
    share.ok_or_else(|| Code::Overloaded.because("the node has too many request bytes in hand; slow down"))
}

struct Unread(Bytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len(), Relaxed);
    }
}
