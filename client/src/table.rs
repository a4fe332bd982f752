//! The calls on one queue table.

use hyper::Method;
use keelq_api::{self as api, Empty, TableOptions};

use crate::call::{segment, with_query};
use crate::transport::Request;
use crate::{Change, Client, Result};

/// A handle on a queue table, which need not exist yet. It is cheap to make and to clone.
#[derive(Clone)]
pub struct Table {
    client: Client,
    path: String,
}

impl Table {
    pub(crate) fn new(client: &Client, name: &str) -> Self {
        Table { client: client.clone(), path: format!("/v1/tables/{}", segment(name)) }
    }

    /// Creates it and its exception queue, unless it exists and agrees with the options that are given.
    pub fn create<'t>(&self, options: TableOptions) -> Change<'t, TableOptions, api::Table> {
        Change::new(&self.client, Method::PUT, self.path.clone(), options)
    }

    /// Changes its `storage` or its `comment`.
    pub fn alter<'t>(&self, options: TableOptions) -> Change<'t, TableOptions, api::Table> {
        Change::new(&self.client, Method::PATCH, self.path.clone(), options)
    }

    /// Drops it and its queues. They must be stopped and empty, unless the change is forced.
    pub fn delete<'t>(&self) -> Change<'t, Empty, Empty> {
        Change::new(&self.client, Method::DELETE, self.path.clone(), Empty {})
    }

    /// Its settings.
    pub async fn info(&self) -> Result<api::Table> {
        self.client.get(Request::read(&self.path)).await
    }

    /// A page of its messages, in every state. Looking changes nothing.
    pub async fn messages(&self, filters: &api::ListMessages) -> Result<api::Messages> {
        self.client.get(Request::read(with_query(&format!("{}/messages", self.path), filters)?)).await
    }
}
