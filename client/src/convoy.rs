//! Small calls that are made at the same time travel as one request.
//!
//! There is no linger: a call goes at once unless others of its kind are on their way, and then with all
//! that gathered meanwhile. A convoy is sent by a task of its own, so no caller's cancelling touches it.
//! If it is refused, which changes nothing, each call goes again alone and gets its own answer.

use std::collections::{HashMap, VecDeque};

use futures_util::future::{BoxFuture, join_all};
use hyper::Method;
use keelq_api::{self as api, Uuid};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::transport::Request;
use crate::{Client, Error, Result};

/// With two on their way to a route, one is being answered while the other is being sent.
const IN_FLIGHT: usize = 2;
const CONVOY_BYTES: usize = 1 << 20;
/// A larger call gains nothing from company.
const RIDER_BYTES: usize = 32 << 10;
/// What a message or a receipt counts as at least, which keeps a convoy within the limit of one call.
const ITEM_BYTES: usize = 256;
/// A rider's idempotency key is this, its convoy's key, a colon and its seat.
const KEY_PREFIX: &str = "convoy:";

/// The body of a call that can travel with others.
pub trait Cargo: Serialize + Send + Sync + Sized + 'static {
    type Reply: DeserializeOwned + Send + 'static;

    fn roads(client: &Client) -> &Roads<Self>;

    /// About its size, unless it must go alone.
    fn bytes(&self) -> Option<usize>;

    fn merge<'a>(parts: impl Iterator<Item = &'a Self>) -> Self;

    /// Takes this call's share off the end of a convoy's reply.
    fn unload(&self, reply: &mut Self::Reply) -> Self::Reply;
}

/// The calls that are waiting, by route.
pub struct Roads<C: Cargo>(Mutex<HashMap<String, Road<C>>>);

struct Road<C: Cargo> {
    waiting: VecDeque<Rider<C>>,
    drivers: usize,
}

struct Rider<C: Cargo> {
    cargo: C,
    caller: oneshot::Sender<Result<C::Reply>>,
}

impl<C: Cargo> Default for Roads<C> {
    fn default() -> Self {
        Roads(Mutex::default())
    }
}

/// Makes a call, in company if it has no key of its own.
pub fn send<C: Cargo>(client: Client, request: Request, cargo: C) -> BoxFuture<'static, Result<C::Reply>> {
    Box::pin(async move {
        if request.key.is_some() || cargo.bytes().is_none_or(|bytes| bytes > RIDER_BYTES) {
            return client.write(request, &cargo).await;
        }
        let (caller, answer) = oneshot::channel();
        let needs_driver = {
            let mut roads = C::roads(&client).0.lock();
            let road = roads.entry(request.path.clone()).or_insert(Road { waiting: VecDeque::new(), drivers: 0 });
            road.waiting.push_back(Rider { cargo, caller });
            let needs_driver = road.drivers < IN_FLIGHT;
            road.drivers += usize::from(needs_driver);
            needs_driver
        };
        if needs_driver {
            tokio::spawn(
                Driver::<C> { client, path: request.path, is_off_duty: false, cargo: Default::default() }.drive(),
            );
        }
        let cause = || Error::OutcomeUnknown { key: String::new(), cause: "the runtime has shut down".into() };
        answer.await.map_err(|_| cause())?
    })
}

/// As [`send`]. A repeat of an enqueue that was in a convoy first asks what became of that.
pub fn send_enqueue(
    client: Client,
    request: Request,
    enqueue: api::Enqueue,
) -> BoxFuture<'static, Result<api::Enqueued>> {
    let seat = request.key.as_ref().and_then(|key| key.strip_prefix(KEY_PREFIX)?.split_once(':'));
    let Some((convoy, Ok(seat))) = seat.map(|(convoy, seat)| (convoy.to_owned(), seat.parse::<usize>())) else {
        return send(client, request, enqueue);
    };
    Box::pin(async move {
        let inquiry = Request { key: Some(convoy), is_repeat: true, ..Request::write(Method::POST, &request.path) };
        match client.write::<api::Enqueued>(inquiry, &api::Enqueue::default()).await {
            Ok(api::Enqueued { ids, duplicates }) if seat < ids.len() => Ok(api::Enqueued {
                ids: vec![ids[seat]],
                duplicates: Vec::from_iter(duplicates.contains(&seat).then_some(0)),
            }),
            Err(error) if error.code().is_none_or(api::Code::is_transient) => {
                Err(Error::OutcomeUnknown { key: request.key.unwrap_or_default(), cause: error.to_string() })
            }
            _ => client.write(request, &enqueue).await,
        }
    })
}

/// Sends one convoy after another, until nobody is waiting.
struct Driver<C: Cargo> {
    client: Client,
    path: String,
    is_off_duty: bool,
    cargo: std::marker::PhantomData<C>,
}

impl<C: Cargo> Driver<C> {
    async fn drive(mut self) {
        while !self.is_off_duty {
            let mut riders = self.board();
            match riders.pop() {
                Some(last) if riders.is_empty() => self.carry_alone(last, None).await,
                Some(last) => self.carry(riders.into_iter().chain([last]).collect()).await,
                None => {}
            }
        }
    }

    /// The next convoy. With nobody waiting, the driver goes off duty under the same lock.
    fn board(&mut self) -> Vec<Rider<C>> {
        let (mut roads, mut riders, mut bytes) = (C::roads(&self.client).0.lock(), Vec::new(), 0);
        while bytes < CONVOY_BYTES
            && let Some(rider) = roads.get_mut(&self.path).and_then(|road| road.waiting.pop_front())
        {
            bytes += rider.cargo.bytes().unwrap_or(0);
            riders.extend((!rider.caller.is_closed()).then_some(rider));
        }
        if bytes == 0 {
            self.is_off_duty = true;
            leave(&mut roads, &self.path);
        }
        riders
    }

    async fn carry(&self, riders: Vec<Rider<C>>) {
        let convoy = Uuid::new_v4().to_string();
        let (key_of, merged) =
            (|seat| format!("{KEY_PREFIX}{convoy}:{seat}"), C::merge(riders.iter().map(|it| &it.cargo)));
        let request = Request { key: Some(convoy.clone()), ..Request::write(Method::POST, &self.path) };
        let riders = riders.into_iter().enumerate();
        match self.client.write(request, &merged).await {
            Ok(mut reply) => riders.rev().for_each(|(_, it)| drop(it.caller.send(Ok(it.cargo.unload(&mut reply))))),
            Err(Error::Refused(problem)) if !problem.code.is_transient() => {
                join_all(riders.map(|(seat, rider)| self.carry_alone(rider, Some(key_of(seat))))).await;
            }
            Err(error) => riders.for_each(|(seat, it)| drop(it.caller.send(Err(share(&error, key_of(seat)))))),
        }
    }

    async fn carry_alone(&self, Rider { cargo, mut caller }: Rider<C>, key: Option<String>) {
        let request = Request { key, ..Request::write(Method::POST, &self.path) };
        tokio::select! {
            biased;
            () = caller.closed() => {}
            reply = self.client.write(request, &cargo) => drop(caller.send(reply)),
        }
    }
}

impl<C: Cargo> Drop for Driver<C> {
    /// Its runtime may shut down while the client lives on in another.
    fn drop(&mut self) {
        if !self.is_off_duty {
            leave(&mut C::roads(&self.client).0.lock(), &self.path);
        }
    }
}

fn leave<C: Cargo>(roads: &mut HashMap<String, Road<C>>, path: &str) {
    match roads.get_mut(path) {
        Some(road) if road.drivers > 1 => road.drivers -= 1,
        _ => drop(roads.remove(path)),
    }
}

/// A convoy's failure, as one of its riders sees it.
fn share(error: &Error, key: String) -> Error {
    match error {
        Error::OutcomeUnknown { cause, .. } => Error::OutcomeUnknown { key, cause: cause.clone() },
        Error::Refused(problem) => Error::Refused(problem.clone()),
        Error::Unreachable(cause) => Error::Unreachable(cause.clone()),
        other => Error::Invalid(other.to_string()),
    }
}

impl Cargo for api::Enqueue {
    type Reply = api::Enqueued;

    fn roads(client: &Client) -> &Roads<Self> {
        &client.shared.enqueues
    }

    fn bytes(&self) -> Option<usize> {
        let ([message], None) = (&self.messages[..], self.txn) else { return None };
        let json = message.payload.as_ref().map_or(0, |json| json.get().len());
        Some(ITEM_BYTES + json + message.payload_base64.as_ref().map_or(0, |bytes| bytes.0.len()))
    }

    fn merge<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let messages = parts.flat_map(|part| part.messages.iter().cloned()).collect();
        api::Enqueue { messages, independent: Some(true), ..Default::default() }
    }

    fn unload(&self, reply: &mut api::Enqueued) -> api::Enqueued {
        let ids = Vec::from_iter(reply.ids.pop());
        let is_duplicate = reply.duplicates.pop_if(|index| *index == reply.ids.len()).is_some();
        api::Enqueued { ids, duplicates: Vec::from_iter(is_duplicate.then_some(0)) }
    }
}

impl Cargo for api::Ack {
    type Reply = api::Settled;

    fn roads(client: &Client) -> &Roads<Self> {
        &client.shared.acks
    }

    fn bytes(&self) -> Option<usize> {
        self.txn.is_none().then_some(ITEM_BYTES * self.receipts.len().max(1))
    }

    fn merge<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        api::Ack { receipts: parts.flat_map(|part| part.receipts.iter().cloned()).collect(), txn: None }
    }

    /// The stale ones are in the order of the receipts. Of a receipt that came twice, it is the later.
    fn unload(&self, reply: &mut api::Settled) -> api::Settled {
        let own = self.receipts.iter().rev().filter_map(|receipt| reply.stale.pop_if(|stale| stale == receipt));
        let mut stale = Vec::from_iter(own);
        stale.reverse();
        api::Settled { stale }
    }
}
