//! A call whose caller is not known yet. Only by finding that out does a front door get a [`Call`].

use std::sync::Arc;

use keelq_api::Problem;
use keelq_engine::query::Reader;
use keelq_engine::{Caller, Error};

use super::Call;
use crate::node::Node;

#[derive(Clone)]
pub struct Visitor(pub(super) Call);

impl Visitor {
    pub async fn with_token(self, token: Option<&str>) -> Result<Call, Problem> {
        self.identify(|reader| reader.authenticate(token)).await
    }

    /// A caller who is let in is checked again where the call takes effect. One who is not is owed a current answer.
    pub async fn identify(self, authenticate: impl Fn(Reader) -> Result<Caller, Error>) -> Result<Call, Problem> {
        Ok(Call { caller: self.0.glance(authenticate).await?, ..self.0 })
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.0.node
    }
}
