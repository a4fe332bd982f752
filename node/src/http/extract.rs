//! From HTTP to requests, and from replies and problems back to HTTP.

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use keelq_api::{Code, Empty, Problem, decode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::leader::not_leading;
use crate::service::Call;

pub const JSON: &str = "application/json";
const PROBLEM_JSON: &str = "application/problem+json";

/// A handler's result.
pub type Reply = Result<Response, Refusal>;

pub struct Refusal(pub Problem);

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Refusal(problem)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = respond(status, PROBLEM_JSON, &self.0);
        if self.0.code == Code::Overloaded {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

pub fn ok(reply: impl Serialize) -> Reply {
    Ok(respond(StatusCode::OK, JSON, &reply))
}

pub fn respond(status: StatusCode, content_type: &'static str, body: &impl Serialize) -> Response {
    let mut json = serde_json::to_vec(body).expect("every reply is JSON with string keys");
    json.push(b'\n');
    (status, [(header::CONTENT_TYPE, HeaderValue::from_static(content_type))], json).into_response()
}

/// The names in a route's path.
pub struct Named<T = String>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Named<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let path = Path::from_request_parts(parts, state).await;
        Ok(Named(path.map_err(|_| Code::InvalidName.because("a name in the path is not UTF-8"))?.0))
    }
}

/// A call with its body and its query, whatever the content type says. Either refuses unknown fields.
pub struct Input<B = Empty, Q = Empty>(pub Call, pub B, pub Q);

impl<B: DeserializeOwned, Q: DeserializeOwned, S: Send + Sync> FromRequest<S> for Input<B, Q> {
    type Rejection = Refusal;

    async fn from_request(mut request: Request, _: &S) -> Result<Self, Refusal> {
        let (call, body) = request.extensions_mut().remove::<(Call, Bytes)>().ok_or_else(not_leading)?;
        Ok(Input(call, decode::body(&body)?, decode::query(request.uri().query().unwrap_or_default())?))
    }
}
