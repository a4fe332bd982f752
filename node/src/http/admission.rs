//! Reads request bodies, within a limit for each and a budget for all of them together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use keelq_api::{Code, Problem, limits};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

/// A request takes a few times its size in memory on its way to the log.
const BUDGET_BYTES: usize = 2 * limits::REQUEST_BYTES;
/// How long a request waits for its share before it is told that the node is overloaded.
const WAIT: Duration = Duration::from_secs(2);
/// A body that makes no progress for this long is given up on.
const STALL: Duration = Duration::from_secs(20);

pub struct Admission(Semaphore);

impl Default for Admission {
    fn default() -> Self {
        Admission(Semaphore::new(BUDGET_BYTES))
    }
}

impl Admission {
    /// A body, and its share of the budget, which is to be held until it has been answered.
    pub async fn read(&self, headers: &HeaderMap, mut body: Body) -> Result<(Bytes, SemaphorePermit<'_>), Problem> {
        let result = self.collect(&mut body).await;
        // Most clients read no reply until they have sent everything, unless they asked first.
        if result.is_err() && !headers.contains_key(header::EXPECT) {
            timeout(WAIT, async { while let Some(Ok(_)) = body.frame().await {} }).await.ok();
        }
        result
    }

    async fn collect(&self, body: &mut Body) -> Result<(Bytes, SemaphorePermit<'_>), Problem> {
        let declared = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
        let mut share = self.share(0, declared).await?;
        let mut bytes = BytesMut::with_capacity(declared);
        let broken = || Code::InvalidArgument.because("the request's body stopped before its end");
        while let Some(frame) = timeout(STALL, body.frame()).await.map_err(|_| broken())? {
            let chunk = frame.map_err(|_| broken())?.into_data().unwrap_or_default();
            if bytes.len() + chunk.len() > share.num_permits() {
                share.merge(self.share(share.num_permits(), bytes.len() + chunk.len()).await?);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.freeze(), share))
    }

    /// What a request that `has` some bytes of the budget must add to get to `needs`.
    async fn share(&self, has: usize, needs: usize) -> Result<SemaphorePermit<'_>, Problem> {
        if needs > limits::REQUEST_BYTES {
            let detail = format!("the request is over the limit of {} bytes; split it", limits::REQUEST_BYTES);
            return Err(Code::TooLarge.because(detail));
        }
        let share = timeout(WAIT, self.0.acquire_many((needs - has) as u32)).await.ok().and_then(Result::ok);
        share.ok_or_else(|| Code::Overloaded.because("the node has too many request bytes in hand; slow down"))
    }
}
