//! Single enqueues that are made on one queue at the same time travel as one request.
//!
//! There is no linger: a message goes at once unless others are on their way, and then with all that
//! gathered meanwhile. A convoy is sent by a task of its own, so no caller's cancelling touches it.
//! If it is refused, which changes nothing, each message goes again alone and gets its own answer.

use std::collections::{HashMap, VecDeque};

use futures_util::future::{BoxFuture, join_all};
use hyper::Method;
use keelq_api::{Code, Enqueue, Enqueued, Message, Uuid};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::transport::Request;
use crate::{Client, Error, Result};

/// With two on their way to a queue, one is being answered while the other is being sent.
const IN_FLIGHT: usize = 2;
const CONVOY_BYTES: usize = 1 << 20;
/// A larger message gains nothing from company.
const RIDER_BYTES: usize = 32 << 10;
/// What a message counts as beside its payload, which keeps a convoy within the limit of one call.
const OVERHEAD_BYTES: usize = 256;
/// A rider's idempotency key is this, its convoy's key, a colon and its seat.
const KEY_PREFIX: &str = "convoy:";

/// The messages that are waiting, by the path of their queue's enqueue.
pub type Roads = Mutex<HashMap<String, Road>>;

#[derive(Default)]
pub struct Road {
    waiting: VecDeque<Rider>,
    drivers: usize,
}

struct Rider {
    message: Message,
    caller: oneshot::Sender<Result<Enqueued>>,
}

/// Makes an enqueue: in company, if it is of one small message and has no option or key of its own.
pub fn send(client: Client, request: Request, mut enqueue: Enqueue) -> BoxFuture<'static, Result<Enqueued>> {
    Box::pin(async move {
        let is_plain = enqueue.txn.is_none() && enqueue.visibility.is_none() && request.key.is_none();
        let can_ride = is_plain && enqueue.messages.len() == 1;
        if let Some(message) = enqueue.messages.pop_if(|message| can_ride && bytes(message) <= RIDER_BYTES) {
            return ride(client, request.path, message).await;
        }
        match inquire(&client, &request).await? {
            Some(reply) => Ok(reply),
            None => client.write(request, &enqueue).await,
        }
    })
}

async fn ride(client: Client, path: String, message: Message) -> Result<Enqueued> {
    let (caller, answer) = oneshot::channel();
    let needs_driver = {
        let mut roads = client.shared.roads.lock();
        let road = roads.entry(path.clone()).or_default();
        road.waiting.push_back(Rider { message, caller });
        let needs_driver = road.drivers < IN_FLIGHT;
        road.drivers += usize::from(needs_driver);
        needs_driver
    };
    if needs_driver {
        tokio::spawn(Driver { client, path, is_off_duty: false }.drive());
    }
    answer.await.map_err(|_| Error::OutcomeUnknown { key: String::new(), cause: "the runtime has shut down".into() })?
}

/// For the repeat of a rider: its reply, if its convoy was applied. If that was not, it now never will be.
async fn inquire(client: &Client, request: &Request) -> Result<Option<Enqueued>> {
    let seat = request.key.as_ref().and_then(|key| key.strip_prefix(KEY_PREFIX)?.split_once(':'));
    let Some((convoy, Ok(seat))) = seat.map(|(convoy, seat)| (convoy.to_owned(), seat.parse())) else {
        return Ok(None);
    };
    let inquiry = Request { key: Some(convoy), is_repeat: true, ..Request::write(Method::POST, &request.path) };
    match client.write(inquiry, &Enqueue::default()).await {
        Ok(reply) => Ok(share_of(&reply, seat)),
        // The convoy's key was concluded with a refusal.
        Err(error) if error.code() == Some(Code::IdempotencyConflict) => Ok(None),
        Err(error) => {
            Err(Error::OutcomeUnknown { key: request.key.clone().unwrap_or_default(), cause: error.to_string() })
        }
    }
}

/// Sends one convoy after another, until nobody is waiting.
struct Driver {
    client: Client,
    path: String,
    is_off_duty: bool,
}

impl Driver {
    async fn drive(mut self) {
        while !self.is_off_duty {
            match <[Rider; 1]>::try_from(self.board()) {
                Ok([rider]) => self.carry_alone(rider, None).await,
                Err(riders) if riders.is_empty() => {}
                Err(riders) => self.carry(riders).await,
            }
        }
    }

    /// The next convoy. With nobody waiting, the driver goes off duty under the same lock.
    fn board(&mut self) -> Vec<Rider> {
        let (mut roads, mut riders, mut load) = (self.client.shared.roads.lock(), Vec::new(), 0);
        while load < CONVOY_BYTES
            && let Some(rider) = roads.get_mut(&self.path).and_then(|road| road.waiting.pop_front())
        {
            load += bytes(&rider.message);
            riders.extend((!rider.caller.is_closed()).then_some(rider));
        }
        if load == 0 {
            self.is_off_duty = true;
            leave(&mut roads, &self.path);
        }
        riders
    }

    async fn carry(&self, riders: Vec<Rider>) {
        let convoy = Uuid::new_v4().to_string();
        let (messages, callers): (Vec<_>, Vec<_>) =
            riders.into_iter().map(|rider| (rider.message, rider.caller)).unzip();
        let (enqueue, callers) = (Enqueue::new(messages).independent(true), callers.into_iter());
        let request = Request { key: Some(convoy.clone()), ..Request::write(Method::POST, &self.path) };
        let key_of = |seat| format!("{KEY_PREFIX}{convoy}:{seat}");
        match self.client.write(request, &enqueue).await {
            Ok(reply) => callers.enumerate().for_each(|(seat, caller)| {
                let short = || Error::OutcomeUnknown { key: key_of(seat), cause: "the reply has too few ids".into() };
                caller.send(share_of(&reply, seat).ok_or_else(short)).ok();
            }),
            Err(Error::Refused(problem)) if !problem.code.is_transient() => {
                let riders =
                    enqueue.messages.into_iter().zip(callers).map(|(message, caller)| Rider { message, caller });
                join_all(riders.enumerate().map(|(seat, rider)| self.carry_alone(rider, Some(key_of(seat))))).await;
            }
            Err(error) => {
                callers.enumerate().for_each(|(seat, caller)| drop(caller.send(Err(retell(&error, key_of(seat))))))
            }
        }
    }

    async fn carry_alone(&self, Rider { message, mut caller }: Rider, key: Option<String>) {
        let request = Request { key, ..Request::write(Method::POST, &self.path) };
        let enqueue = Enqueue::new([message]);
        tokio::select! {
            biased;
            () = caller.closed() => {}
            reply = self.client.write(request, &enqueue) => drop(caller.send(reply)),
        }
    }
}

impl Drop for Driver {
    /// Its runtime may shut down while the client lives on in another.
    fn drop(&mut self) {
        if !self.is_off_duty {
            leave(&mut self.client.shared.roads.lock(), &self.path);
        }
    }
}

fn leave(roads: &mut HashMap<String, Road>, path: &str) {
    match roads.get_mut(path) {
        Some(road) if road.drivers > 1 => road.drivers -= 1,
        _ => drop(roads.remove(path)),
    }
}

fn bytes(message: &Message) -> usize {
    let json = message.payload.as_ref().map_or(0, |json| json.get().len());
    OVERHEAD_BYTES + json + message.payload_base64.as_ref().map_or(0, |bytes| bytes.0.len())
}

fn share_of(reply: &Enqueued, seat: usize) -> Option<Enqueued> {
    let mut share = Enqueued::default();
    share.ids.push(*reply.ids.get(seat)?);
    share.duplicates.extend(reply.duplicates.binary_search(&seat).map(|_| 0));
    Some(share)
}

/// A convoy's failure, as one of its riders sees it.
fn retell(error: &Error, key: String) -> Error {
    match error {
        Error::OutcomeUnknown { cause, .. } => Error::OutcomeUnknown { key, cause: cause.clone() },
        Error::Refused(problem) => Error::Refused(problem.clone()),
        Error::Unreachable(cause) => Error::Unreachable(cause.clone()),
        other => Error::Invalid(other.to_string()),
    }
}
