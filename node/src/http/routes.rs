//! Every route, and the call of the service that it stands for.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Router, middleware};
use keelq_api::decode::quote;
use keelq_api::*;
use keelq_engine::Op;
use keelq_engine::query;
use keelq_engine::render::Thing;

use super::dispatch::{Dispatcher, Origin, dispatch, name_leader};
use super::extract::{Input, JSON, Named, Reply, ok, respond};
use super::forward::STREAM;
use crate::leadership::Leadership;
use crate::service::{self, Call};

type Shared = State<Arc<Dispatcher>>;

pub fn router(dispatcher: Arc<Dispatcher>) -> Router {
    Router::new()
        .merge(tables())
        .merge(queues())
        .merge(messages())
        .merge(transactions())
        .merge(operations())
        .route_layer(middleware::from_fn_with_state(dispatcher.clone(), dispatch))
        .route("/v1/cluster", get(cluster))
        .route("/livez", get(async || ok(Empty {})))
        .route("/readyz", get(async |State(door): Shared| service::is_ready(&door.node).await.map(|()| ok(Empty {}))?))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(middleware::map_response_with_state(dispatcher.clone(), name_leader))
        .with_state(dispatcher)
}

fn tables() -> Router<Arc<Dispatcher>> {
    type Change<B> = Input<B, ChangeOptions>;
    let list =
        async |Input(call, _, page): Input<Empty, ListTables>| ok(call.read(|state| state.tables(&page)).await?);
    let show = async |Named(name): Named, Input(call, ..): Input| ok(call.read(|state| state.table(&name)).await?);
    let create = async |Named(name): Named, Input(call, options, how): Change<TableOptions>| {
        change(call, query::create_table(&name, &options, how)).await
    };
    let alter = async |Named(name): Named, Input(call, options, how): Change<TableOptions>| {
        change(call, query::alter_table(&name, &options, how)).await
    };
    let drop = async |Named(name): Named, Input(call, _, how): Change<Empty>| {
        change(call, query::drop_table(&name, how)).await
    };
    let view = async |Named(name): Named, Input(call, _, filters): Input<Empty, ListMessages>| {
        ok(call.read(|state| state.messages(&name, &filters)).await?)
    };
    Router::new()
        .route("/v1/tables", get(list))
        .route("/v1/tables/{table}", get(show).put(create).patch(alter).delete(drop))
        .route("/v1/tables/{table}/messages", get(view))
}

fn queues() -> Router<Arc<Dispatcher>> {
    type Change<B> = Input<B, ChangeOptions>;
    let list =
        async |Input(call, _, page): Input<Empty, ListQueues>| ok(call.read(|state| state.queues(&page)).await?);
    let show = async |Named(name): Named, Input(call, ..): Input| ok(call.read(|state| state.queue(&name)).await?);
    let create = async |Named(name): Named, Input(call, options, how): Change<QueueOptions>| {
        change(call, query::create_queue(&name, &options, how)).await
    };
    let alter = async |Named(name): Named, Input(call, options, how): Change<QueueOptions>| {
        change(call, query::alter_queue(&name, &options, how)).await
    };
    let drop = async |Named(name): Named, Input(call, _, how): Change<Empty>| {
        change(call, query::drop_queue(&name, how)).await
    };
    let start =
        async |Named(name): Named, Input(call, start, _): Input<Start>| change(call, query::start(&name, start)).await;
    let stop = async |Named(name): Named, Input(call, stop, _): Input<Stop>| ok(call.stop(&name, stop).await?);
    let subscribers = async |Named(name): Named, Input(call, _, page): Input<Empty, Paging>| {
        ok(call.read(|state| state.subscribers(&name, &page)).await?)
    };
    let subscribe = async |Named((queue, name)): Named<(String, String)>,
                           Input(call, options, how): Change<SubscriberOptions>| {
        change(call, query::subscribe(&queue, &name, &options, how)).await
    };
    let unsubscribe = async |Named((queue, name)): Named<(String, String)>, Input(call, _, how): Change<Empty>| {
        change(call, query::unsubscribe(&queue, &name, how)).await
    };
    Router::new()
        .route("/v1/queues", get(list))
        .route("/v1/queues/{queue}", get(show).put(create).patch(alter).delete(drop))
        .route("/v1/queues/{queue}/start", post(start))
        .route("/v1/queues/{queue}/stop", post(stop))
        .route("/v1/queues/{queue}/subscribers", get(subscribers))
        .route("/v1/queues/{queue}/subscribers/{name}", put(subscribe).delete(unsubscribe))
}

fn messages() -> Router<Arc<Dispatcher>> {
    let enqueue =
        async |Named(queue): Named, Input(call, body, _): Input<Enqueue>| ok(call.enqueue(&queue, &body).await?);
    let dequeue =
        async |Named(queue): Named, Input(call, body, _): Input<Dequeue>| ok(call.dequeue(&queue, body).await?);
    let sweep = |redrive| {
        async move |Named(queue): Named, Input(call, body, _): Input<Selection>| {
            ok(call.sweep(&queue, redrive, &body).await?)
        }
    };
    let ack = async |Input(call, body, _): Input<Ack>| ok(call.settle(query::ack(&body), &body.receipts).await?);
    let nack = async |Input(call, body, _): Input<Nack>| ok(call.settle(query::nack(&body), &body.receipts).await?);
    let extend =
        async |Input(call, body, _): Input<Extend>| ok(call.settle(query::extend(&body), &body.receipts).await?);
    Router::new()
        .route("/v1/queues/{queue}/enqueue", post(enqueue))
        .route("/v1/queues/{queue}/dequeue", post(dequeue))
        .route("/v1/queues/{queue}/purge", post(sweep(false)))
        .route("/v1/queues/{queue}/redrive", post(sweep(true)))
        .route("/v1/ack", post(ack))
        .route("/v1/nack", post(nack))
        .route("/v1/extend", post(extend))
        .route("/v1/commit", post(async |Input(call, body, _): Input<Commit>| ok(call.pass_on(&body).await?)))
        .route("/v1/listen", post(async |Input(call, body, _): Input<Listen>| ok(call.listen(&body).await?)))
}

fn transactions() -> Router<Arc<Dispatcher>> {
    let list =
        async |Input(call, _, page): Input<Empty, Paging>| ok(call.read(|state| state.transactions(&page)).await?);
    let begin = async |Input(call, body, _): Input<Timeout>| ok(call.transact(query::begin(body)).await?);
    let show = async |Named(id): Named, Input(call, ..): Input| {
        let id = txn(&id)?;
        ok(call.read(|state| state.transaction(id)).await?)
    };
    let extend = async |Named(id): Named, Input(call, body, _): Input<Timeout>| {
        ok(call.transact(query::prolong(txn(&id)?, body)).await?)
    };
    let end = |op: fn(Uuid) -> Op| {
        async move |Named(id): Named, Input(call, ..): Input| ok(call.transact(txn(&id).map(op)).await?)
    };
    Router::new()
        .route("/v1/transactions", get(list).post(begin))
        .route("/v1/transactions/{txn}", get(show))
        .route("/v1/transactions/{txn}/extend", post(extend))
        .route("/v1/transactions/{txn}/commit", post(end(query::commit)))
        .route("/v1/transactions/{txn}/rollback", post(end(query::rollback)))
}

fn operations() -> Router<Arc<Dispatcher>> {
    let timers = async |Input(call, ..): Input| ok(call.read(|state| state.time_manager()).await?);
    let switch = |running| async move |Input(call, ..): Input| ok(call.switch_time_manager(running).await?);
    let transfer = async |Input(call, body, _): Input<TransferLeader>| ok(call.transfer_leader(&body).await?);
    let remove = async |Named(name): Named, Input(call, ..): Input| ok(call.remove_member(&name).await?);
    Router::new()
        .route("/v1/time-manager", get(timers))
        .route("/v1/time-manager/start", post(switch(true)))
        .route("/v1/time-manager/stop", post(switch(false)))
        .route("/v1/cluster/transfer-leader", post(transfer))
        .route("/v1/cluster/verify", post(async |Input(call, ..): Input| ok(call.verify().await?)))
        .route("/v1/cluster/members/{name}", delete(remove))
        .route("/v1/backup", get(backup))
}

async fn change(call: Call, op: Result<Op, Problem>) -> Reply {
    let (thing, is_new) = call.change(op).await?;
    let status = match thing {
        Thing::Staged(_) => StatusCode::ACCEPTED,
        _ if is_new => StatusCode::CREATED,
        _ => StatusCode::OK,
    };
    Ok(respond(status, JSON, &thing))
}

async fn backup(Input(call, ..): Input) -> Reply {
    let (length, chunks) = call.backup().await?;
    let headers = [(header::CONTENT_TYPE, STREAM.to_owned()), (header::CONTENT_LENGTH, length.to_string())];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// The leader's view if it can be had soon, and otherwise this node's own.
async fn cluster(State(door): Shared, Extension(origin): Extension<Origin>, request: Request) -> Reply {
    decode::query::<Empty>(request.uri().query().unwrap_or_default())?;
    let leadership = door.node.leadership.borrow().clone();
    if let (Leadership::Following(id, leader), Origin::Client) = (leadership, origin) {
        let asked = door.forwarder.send(id, &leader.address, request.map(|_| Default::default()));
        if let Ok(Ok(response)) = tokio::time::timeout(Duration::from_secs(1), asked).await {
            return Ok(response);
        }
        // It is following a leader that does not answer.
        let mut cluster = service::describe(&door.node);
        cluster.leader = None;
        cluster.members.iter_mut().for_each(|member| member.role = member.role.max(Role::Follower));
        return ok(cluster);
    }
    ok(service::describe(&door.node))
}

async fn no_route(request: Request) -> Reply {
    let (method, path) = (request.method(), quote(request.uri().path()));
    Err(Code::NotFound.because(format!("there is no route {method} {path}; check the method and the path")).into())
}

fn txn(text: &str) -> Result<Uuid, Problem> {
    text.parse().map_err(|_| Code::InvalidArgument.because(format!("{} is not a transaction's id", quote(text))))
}
