//! Every route of the API that the leader serves, and the call of the service that it stands for.

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use keelq_api::decode::quote;
use keelq_api::{self as api, *};
use keelq_engine::query;
use serde_json::json;

use super::extract::Input;
use super::forward::STREAM;
use super::table::Table;

type Query<Q> = Input<Empty, Q>;
type Change<B = Empty> = Input<B, ChangeOptions>;

pub fn add_to(routes: &mut Table) {
    messages(routes);
    transactions(routes);
    routes.is_administration = true;
    tables(routes);
    queues(routes);
    users(routes);
    operations(routes);
    routes.is_administration = false;
}

fn messages(routes: &mut Table) {
    routes.call("POST /v1/queues/{queue}/enqueue", "Enqueue messages", async |it: Input<Enqueue>| {
        it.call.enqueue(&it.name, &it.body).await
    });
    routes.call("POST /v1/queues/{queue}/dequeue", "Take, lock or browse messages", async |it: Input<Dequeue>| {
        it.call.dequeue(&it.name, it.body).await
    });
    routes.call("POST /v1/ack", "Consume leased messages", async |it: Input<Ack>| {
        it.call.settle(query::ack(&it.body), &it.body.receipts).await
    });
    routes.call("POST /v1/nack", "Give leased messages back", async |it: Input<Nack>| {
        it.call.settle(query::nack(&it.body), &it.body.receipts).await
    });
    routes.call("POST /v1/extend", "Start leases again", async |it: Input<Extend>| {
        it.call.settle(query::extend(&it.body), &it.body.receipts).await
    });
    routes.call("POST /v1/commit", "Ack and enqueue as one", async |it: Input<Commit>| it.call.pass_on(&it.body).await);
    routes.call("POST /v1/listen", "Wait on several queues", async |it: Input<Listen>| it.call.listen(&it.body).await);
}

fn transactions(routes: &mut Table) {
    routes.call("GET /v1/transactions", "List open transactions", async |it: Query<Paging>| {
        it.call.read(|state| state.transactions(&it.query)).await
    });
    routes.call("POST /v1/transactions", "Begin a transaction", async |it: Input<Timeout>| {
        it.call.transact(query::begin(it.body)).await
    });
    routes.call("GET /v1/transactions/{txn}", "Show a transaction", async |it: Input| {
        it.call.read(|state| state.transaction(txn(&it.name)?)).await
    });
    routes.call("POST /v1/transactions/{txn}/extend", "Start its timeout again", async |it: Input<Timeout>| {
        it.call.transact(query::prolong(txn(&it.name)?, it.body)).await
    });
    routes.call("POST /v1/transactions/{txn}/commit", "Commit", async |it: Input| {
        it.call.transact(txn(&it.name).map(query::commit)).await
    });
    routes.call("POST /v1/transactions/{txn}/rollback", "Roll back", async |it: Input| {
        it.call.transact(txn(&it.name).map(query::rollback)).await
    });
}

fn tables(routes: &mut Table) {
    routes.call("GET /v1/tables", "List tables", async |it: Query<ListTables>| {
        it.call.read(|state| state.tables(&it.query)).await
    });
    routes.call("GET /v1/tables/{table}", "Show a table", async |it: Input| {
        it.call.read(|state| state.table(&it.name)).await
    });
    routes.change::<api::Table, _, _>("PUT /v1/tables/{table}", "Create a table", |it: &Change<TableOptions>| {
        query::create_table(&it.name, &it.body, it.query)
    });
    routes.change::<api::Table, _, _>("PATCH /v1/tables/{table}", "Alter a table", |it: &Change<TableOptions>| {
        query::alter_table(&it.name, &it.body, it.query)
    });
    routes.change::<Empty, _, _>("DELETE /v1/tables/{table}", "Drop a table", |it: &Change| {
        query::drop_table(&it.name, it.query)
    });
    routes.call("GET /v1/tables/{table}/messages", "View a table's messages", async |it: Query<ListMessages>| {
        it.call.read_much(|state| state.messages(&it.name, &it.query)).await
    });
}

fn queues(routes: &mut Table) {
    routes.call("GET /v1/queues", "List queues", async |it: Query<ListQueues>| {
        it.call.read(|state| state.queues(&it.query)).await
    });
    routes.call("GET /v1/queues/{queue}", "Show a queue", async |it: Input| {
        it.call.read(|state| state.queue(&it.name)).await
    });
    routes.change::<Queue, _, _>("PUT /v1/queues/{queue}", "Create a queue", |it: &Change<QueueOptions>| {
        query::create_queue(&it.name, &it.body, it.query)
    });
    routes.change::<Queue, _, _>("PATCH /v1/queues/{queue}", "Alter a queue", |it: &Change<QueueOptions>| {
        query::alter_queue(&it.name, &it.body, it.query)
    });
    routes.change::<Empty, _, _>("DELETE /v1/queues/{queue}", "Drop a queue", |it: &Change| {
        query::drop_queue(&it.name, it.query)
    });
    routes.change::<Queue, _, _>("POST /v1/queues/{queue}/start", "Start a queue", |it: &Input<Start>| {
        query::start(&it.name, it.body)
    });
    routes.call("POST /v1/queues/{queue}/stop", "Stop a queue", async |it: Input<Stop>| {
        it.call.stop(&it.name, it.body).await
    });
    routes.call("POST /v1/queues/{queue}/purge", "Delete chosen messages", async |it: Input<Selection>| {
        it.call.sweep(&it.name, false, &it.body).await
    });
    routes.call(
        "POST /v1/queues/{queue}/redrive",
        "Return chosen messages to their queues",
        async |it: Input<Selection>| it.call.sweep(&it.name, true, &it.body).await,
    );
    routes.call("GET /v1/queues/{queue}/subscribers", "List subscribers", async |it: Query<Paging>| {
        it.call.read(|state| state.subscribers(&it.name, &it.query)).await
    });
    let subscribe = |it: &Change<SubscriberOptions>| query::subscribe(&it.name, &it.part, &it.body, it.query);
    routes.change::<Subscriber, _, _>(
        "PUT /v1/queues/{queue}/subscribers/{name}",
        "Add or change a subscriber",
        subscribe,
    );
    let unsubscribe = |it: &Change| query::unsubscribe(&it.name, &it.part, it.query);
    routes.change::<Empty, _, _>("DELETE /v1/queues/{queue}/subscribers/{name}", "Remove a subscriber", unsubscribe);
}

fn users(routes: &mut Table) {
    routes.call("GET /v1/users", "List users", async |it: Query<Paging>| {
        it.call.read(|state| state.users(&it.query)).await
    });
    routes.call("GET /v1/users/{user}", "Show a user", async |it: Input| {
        it.call.read(|state| state.user(&it.name)).await
    });
    routes.change::<User, _, _>(
        "PUT /v1/users/{user}",
        "Create a user, or set its roles",
        |it: &Input<UserOptions>| query::put_user(&it.name, &it.body),
    );
    routes.change::<Empty, _, _>("DELETE /v1/users/{user}", "Drop a user", |it: &Input| query::drop_user(&it.name));
    routes.change::<User, _, _>("POST /v1/users/{user}/grant", "Grant", |it: &Input<Grant>| {
        query::grant(&it.name, &it.body)
    });
    routes.change::<User, _, _>("POST /v1/users/{user}/revoke", "Revoke", |it: &Input<Grant>| {
        query::revoke(&it.name, &it.body)
    });
    routes.call("POST /v1/users/{user}/tokens", "Make a token", async |it: Input| it.call.make_token(&it.name).await);
    routes.call("POST /v1/users/{user}/access-keys", "Make an access key for SQS", async |it: Input| {
        it.call.make_access_key(&it.name).await
    });
    routes.change::<User, _, _>(
        "DELETE /v1/users/{user}/tokens/{id}",
        "Revoke a token or an access key",
        |it: &Input| query::drop_credential(&it.name, &it.part),
    );
}

fn operations(routes: &mut Table) {
    routes.call("GET /v1/time-manager", "Show the time manager", async |it: Input| {
        it.call.read(|state| state.time_manager()).await
    });
    routes.call("POST /v1/time-manager/start", "Start it", async |it: Input| it.call.switch_time_manager(true).await);
    routes.call("POST /v1/time-manager/stop", "Stop it", async |it: Input| it.call.switch_time_manager(false).await);
    routes.call("POST /v1/cluster/transfer-leader", "Have another member lead", async |it: Input<TransferLeader>| {
        it.call.transfer_leader(&it.body).await
    });
    routes.call("POST /v1/cluster/verify", "Compare the replicas", async |it: Input| it.call.verify().await);
    routes.call("DELETE /v1/cluster/members/{name}", "Remove a member", async |it: Input| {
        it.call.remove_member(&it.name).await
    });
    let backup = async |it: Input| {
        let (length, chunks) = it.call.backup().await?;
        let headers = [(header::CONTENT_TYPE, STREAM.to_owned()), (header::CONTENT_LENGTH, length.to_string())];
        Ok((headers, Body::from_stream(chunks)).into_response())
    };
    routes.served("GET /v1/backup", "Take a backup", backup)["responses"]["200"] =
        json!({"description": "The backup", "content": {STREAM: {}}});
}

fn txn(text: &str) -> Result<Uuid, Problem> {
    text.parse().map_err(|_| Code::InvalidArgument.because(format!("{} is not a transaction's id", quote(text))))
}
