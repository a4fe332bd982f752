//! The routes that a node answers by itself, with or without a leader.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use keelq_api::{self as api, Empty, ListQueues, Role, decode, limits};
use keelq_engine::Error;
use serde_json::json;
use tokio::task::block_in_place;

use super::dispatch::{Dispatcher, Origin};
use super::extract::{Reply, ok};
use super::guard;
use super::table::Table;
use crate::leadership::Leadership;
use crate::node::Node;
use crate::{metrics, service};

type Shared = State<Arc<Dispatcher>>;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn add_to(routes: &mut Table) {
    let (members, nothing) =
        (routes.document.reply::<api::Cluster>("The members"), routes.document.reply::<Empty>("It is"));
    routes.raw::<Empty, Empty, _>("GET /v1/cluster", "Show the members and the leader", cluster)["responses"]["200"] =
        members;
    routes.raw::<Empty, Empty, _>("GET /metrics", "Metrics for Prometheus", scrape)["responses"]["200"] =
        json!({"description": "The metrics", "content": {"application/openmetrics-text": {}}});
    let live = routes.raw::<Empty, Empty, _>("GET /livez", "Whether the process is alive", async || ok(Empty {}));
    (live["responses"]["200"], live["security"]) = (nothing.clone(), json!([]));
    let is_ready = async |State(door): Shared| service::is_ready(&door.node).await.map(|()| ok(Empty {}))?;
    let ready = routes.raw::<Empty, Empty, _>("GET /readyz", "Whether it is a voter that has caught up", is_ready);
    (ready["responses"]["200"], ready["security"]) = (nothing, json!([]));
}

/// The leader's view if it can be had soon, and otherwise this node's own.
async fn cluster(State(door): Shared, Extension(origin): Extension<Origin>, request: Request) -> Reply {
    guard::admit_here(&door.node, request.headers()).await?;
    decode::query::<Empty>(request.uri().query().unwrap_or_default())?;
    let leadership = door.node.leadership.borrow().clone();
    let (Leadership::Following(id, leader), Origin::Client) = (leadership, origin) else {
        return ok(service::describe(&door.node));
    };
    let mut request = request.map(|_| Default::default());
    request.headers_mut().remove(header::CONTENT_LENGTH);
    match tokio::time::timeout(Duration::from_secs(1), door.forwarder.send(id, &leader.address, request)).await {
        Ok(Ok(response)) => Ok(response),
        // It is following a leader that does not answer.
        _ => {
            let mut cluster = service::describe(&door.node);
            cluster.leader = None;
            cluster.members.iter_mut().for_each(|member| member.role = member.role.max(Role::Follower));
            ok(cluster)
        }
    }
}

async fn scrape(State(door): Shared, headers: HeaderMap) -> Reply {
    guard::admit_here(&door.node, &headers).await?;
    let is_leader = matches!(*door.node.leadership.borrow(), Leadership::Leading(_));
    let page =
        block_in_place(|| metrics::render(&door.node, is_leader.then(|| queues(&door.node, &headers).ok()).flatten()));
    Ok(([(header::CONTENT_TYPE, OPENMETRICS)], page).into_response())
}

/// All that the caller may see.
fn queues(node: &Node, headers: &HeaderMap) -> Result<Vec<api::Queue>, Error> {
    let caller = node.reader().authenticate(guard::bearer(headers))?;
    let (mut all, mut request) = (Vec::new(), ListQueues { limit: Some(limits::PAGE), ..Default::default() });
    loop {
        let page = node.reader().for_caller(&caller).queues(&request)?;
        all.extend(page.queues);
        request.cursor = page.cursor;
        if request.cursor.is_none() {
            return Ok(all);
        }
    }
}
