//! Users, their tokens and their grants.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Privilege, UserRole};

/// The body of `PUT /v1/users/{u}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct UserOptions {
    /// Replaces the user's roles, if it is given.
    pub roles: Option<Vec<UserRole>>,
}

/// A user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct User {
    pub name: String,
    pub roles: Vec<UserRole>,
    pub grants: Vec<Grant>,
    /// The ids of its tokens and its access keys.
    pub tokens: Vec<String>,
}

/// A page of users.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct Users {
    pub users: Vec<User>,
    pub cursor: Option<String>,
}

/// A privilege on a queue or on a schema. `type_access` is on neither.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(feature = "exhaustive", serde(deny_unknown_fields))]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct Grant {
    pub privilege: Privilege,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
}

/// A new token. Only its hash is stored, so this is the one time that it is shown.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct Token {
    pub id: String,
    /// It is sent as `Authorization: Bearer`.
    pub token: String,
}

/// A new access key, for SQS clients. This is the one time that its secret is shown.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct AccessKey {
    /// `AWS_ACCESS_KEY_ID`. It is revoked as a token is.
    pub id: String,
    /// `AWS_SECRET_ACCESS_KEY`.
    pub secret: String,
}
