//! From HTTP to requests, and from replies and problems back to HTTP.

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use keelq_api::{Code, Empty, Problem, decode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::guard;
use crate::leader::not_leading;
use crate::service::{Call, Visitor};

pub const JSON: &str = "application/json";
pub const PROBLEM_JSON: &str = "application/problem+json";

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
        let advice = match self.0.code {
            Code::Overloaded => Some((header::RETRY_AFTER, "1")),
            Code::Unauthenticated => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.extensions_mut().insert(self.0.code);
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

/// A call of a known caller, with its body and its query, whatever the content type says.
pub struct Input<B = Empty, Q = Empty> {
    pub call: Call,
    /// The first name in the path, and the second.
    pub name: String,
    pub part: String,
    pub body: B,
    pub query: Q,
    /// The body as it came.
    pub raw: Bytes,
}

impl<B: DeserializeOwned, Q: DeserializeOwned, S: Send + Sync> FromRequest<S> for Input<B, Q> {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refusal> {
        let (mut parts, _) = request.into_parts();
        let (visitor, body) = parts.extensions.remove::<(Visitor, Bytes)>().ok_or_else(not_leading)?;
        let call = visitor.with_token(guard::bearer(&parts.headers)).await?;
        let names = Path::<Vec<String>>::from_request_parts(&mut parts, state).await;
        let mut names = names.map_err(|_| Code::InvalidName.because("a name in the path is not UTF-8"))?.0.into_iter();
        let (name, part) = (names.next().unwrap_or_default(), names.next().unwrap_or_default());
        Ok(Input {
            call,
            name,
            part,
            body: decode::body(&body)?,
            query: decode::query(parts.uri.query().unwrap_or_default())?,
            raw: body,
        })
    }
}
