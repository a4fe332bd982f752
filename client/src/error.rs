//! How a call can fail. Each way says whether the call was applied.

use keelq_api::{Code, Problem};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not succeed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cluster refused it, and nothing changed.
    #[error(transparent)]
    Refused(Box<Problem>),
    /// No leader could be reached in time, and nothing changed.
    #[error("cannot reach the cluster: {0}")]
    Unreachable(String),
    /// It may have been applied. Within five minutes it is safe to repeat it with this key: see [`crate::Call::repeat`].
    #[error("the outcome is unknown ({cause}); repeat the call with the idempotency key {key}")]
    #[non_exhaustive]
    OutcomeUnknown { key: String, cause: String },
    /// A call in the transaction was cancelled or has an unknown outcome, so it was rolled back and not committed.
    #[error("a call in this transaction has an unknown outcome, so it can only be rolled back")]
    InDoubt,
    /// The call could not be made as it was given, and nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// A payload could not be turned into JSON, or read from it.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

impl Error {
    /// The code of a refusal.
    pub fn code(&self) -> Option<Code> {
        match self {
            Error::Refused(problem) => Some(problem.code),
            _ => None,
        }
    }

    /// Whether the call may have been applied.
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self, Error::OutcomeUnknown { .. })
    }
}
