//! The calls on one user. They need `aq_administrator_role`, but for a user's look at itself.

use hyper::Method;
use keelq_api::{self as api, Empty, Grant, UserOptions};

use crate::call::segment;
use crate::transport::Request;
use crate::{Call, Client, Result};

/// A handle on a user, who need not exist yet. It is cheap to make and to clone.
#[derive(Clone)]
pub struct User {
    client: Client,
    path: String,
}

impl User {
    pub(crate) fn new(client: &Client, name: &str) -> Self {
        User { client: client.clone(), path: format!("/v1/users/{}", segment(name)) }
    }

    /// Creates it, or replaces its roles if they are given.
    pub fn create(&self, options: UserOptions) -> Call<'static, UserOptions, api::User> {
        Call::new(&self.client, Method::PUT, &self.path, options)
    }

    /// Drops it, with its grants and tokens.
    pub fn delete(&self) -> Call<'static, Empty, Empty> {
        Call::new(&self.client, Method::DELETE, &self.path, Empty {})
    }

    /// Its roles, its grants, and the ids of its tokens.
    pub async fn info(&self) -> Result<api::User> {
        self.client.get(Request::read(&self.path)).await
    }

    /// Gives it a privilege.
    pub fn grant(&self, grant: Grant) -> Call<'static, Grant, api::User> {
        Call::post(&self.client, format!("{}/grant", self.path), grant)
    }

    /// Takes a privilege away. That holds at once, for blocked calls too.
    pub fn revoke(&self, grant: Grant) -> Call<'static, Grant, api::User> {
        Call::post(&self.client, format!("{}/revoke", self.path), grant)
    }

    /// Makes a token, which is shown only in this reply.
    pub fn create_token(&self) -> Call<'static, Empty, api::Token> {
        Call::post(&self.client, format!("{}/tokens", self.path), Empty {})
    }

    /// Makes an access key for SQS clients, whose secret is shown only in this reply.
    pub fn create_access_key(&self) -> Call<'static, Empty, api::AccessKey> {
        Call::post(&self.client, format!("{}/access-keys", self.path), Empty {})
    }

    /// Revokes the token, or the access key, with this id.
    pub fn revoke_token(&self, id: &str) -> Call<'static, Empty, api::User> {
        Call::new(&self.client, Method::DELETE, format!("{}/tokens/{}", self.path, segment(id)), Empty {})
    }
}
