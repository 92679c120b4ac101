//! The outcome of one check.

use itertools::Itertools;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    /// The check does not apply, or cannot be made.
    Skipped,
    Ok,
    /// Something is not measured, or costs more, as may be intended.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub status: Status,
    pub detail: String,
    /// How to fix the problem. Every warning and failure has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Finding {
    pub fn skipped(why: impl Into<String>) -> Self {
        Self { status: Status::Skipped, detail: why.into(), cure: None }
    }

    pub fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, ..Self::skipped(detail) }
    }

    pub fn warning(detail: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Status::Warning, detail: detail.into(), cure: Some(cure.into()) }
    }

    pub fn failed(detail: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Status::Failed, ..Self::warning(detail, cure) }
    }

    /// Splits a message at its last semicolon, after which gputally's errors give the next step.
    pub fn from_message(message: &str, otherwise: &str) -> Self {
        let (detail, cure) = message.rsplit_once("; ").unwrap_or((message, otherwise));
        Self::failed(detail, cure)
    }

    pub fn from_error(what: &str, error: &anyhow::Error) -> Self {
        Self::from_message(&format!("{what}: {error:#}"), "remove that cause, and run this again")
    }

    /// Joins the warnings and failures, or the other findings if there are none.
    pub fn of_all(mut parts: Vec<Self>) -> Self {
        let status = parts.iter().map(|part| part.status).max().unwrap_or(Status::Skipped);
        parts.retain(|part| part.status >= status.min(Status::Warning));
        parts.sort_by_key(|part| std::cmp::Reverse(part.status));
        let cure = parts.iter().filter_map(|part| part.cure.as_deref()).dedup().join("; ");
        let detail = parts.iter().map(|part| &part.detail).join("; ");
        Self { status, detail, cure: Some(cure).filter(|cure| !cure.is_empty()) }
    }
}
