//! Puts the routes together, under the layers that every request passes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use keelq_api::decode::quote;
use keelq_api::{Code, LEADER_HEADER, MEMBERS_HEADER};

use super::dispatch::{Dispatcher, Origin, dispatch};
use super::extract::{JSON, Refusal};
use super::forward::Forwarded;
use super::table::Table;
use super::{console, guard, local, routes};
use crate::leadership::Leadership;
use crate::node::Node;
use crate::sqs;

pub fn router(dispatcher: Arc<Dispatcher>) -> Router {
    let mut table = Table::default();
    routes::add_to(&mut table);
    table.router = table.router.route_layer(from_fn_with_state(dispatcher.clone(), dispatch));
    local::add_to(&mut table);
    let sqs =
        post(sqs::serve).route_layer(from_fn_with_state(dispatcher.clone(), dispatch)).route_layer(from_fn(sqs::adapt));
    let document = Bytes::from(table.document.finish().to_string());
    table
        .router
        .route("/openapi.json", get(async move || ([(header::CONTENT_TYPE, JSON)], document)))
        .route("/", sqs.clone())
        .route(&format!("/{}/{{queue}}", sqs::ACCOUNT), sqs)
        .merge(console::router())
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(from_fn_with_state(dispatcher.clone(), receive))
        .with_state(dispatcher)
}

/// Turns browsers away that must be, counts the call, and names the leader and the members in its reply.
async fn receive(State(dispatcher): State<Arc<Dispatcher>>, request: Request, next: Next) -> Response {
    let (node, method) = (&dispatcher.node, request.method().clone());
    let (path, is_client) =
        (request.extensions().get::<MatchedPath>().cloned(), request.extensions().get() == Some(&Origin::Client));
    let mut response = match is_client.then(|| guard::check_browser(node, request.headers())) {
        Some(Err(problem)) => Refusal(problem).into_response(),
        _ => next.run(request).await,
    };
    if response.extensions().get::<Forwarded>().is_none() {
        let code = response.extensions().get::<Code>().copied();
        let path = path.filter(|_| ["GET", "PUT", "POST", "PATCH", "DELETE"].contains(&method.as_str()));
        let route = path.map_or("other".into(), |path| format!("{method} {}", path.as_str()));
        node.local.metrics.count_call(route, code.map_or("ok", Code::as_str));
    }
    name_nodes(node, response.headers_mut());
    response
}

/// A node with no leader names no members either: it may have been removed long ago.
fn name_nodes(node: &Node, headers: &mut HeaderMap) {
    let leader = match &*node.leadership.borrow() {
        Leadership::Unknown => return,
        Leadership::Following(_, leader) => leader.url.clone(),
        Leadership::Leading(_) => node.options.advertise.clone(),
    };
    let roles = node.roles();
    let members = Vec::from_iter(roles.membership_config.nodes().map(|(_, member)| &*member.url)).join(",");
    for (name, urls) in [(LEADER_HEADER, leader), (MEMBERS_HEADER, members)] {
        HeaderValue::try_from(urls).map(|urls| headers.insert(name, urls)).ok();
    }
}

async fn no_route(request: Request) -> Refusal {
    let (method, path) = (request.method(), quote(request.uri().path()));
    Code::NotFound.because(format!("there is no route {method} {path}; check the method and the path")).into()
}
