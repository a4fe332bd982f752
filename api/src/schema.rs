//! The JSON Schemas of the types that are read and written by hand, for the OpenAPI document.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::{Agent, Base64, Code, HeaderValue, Recipient, Retries, Seconds, Timestamp, Wait, limits};

macro_rules! schemas {
    ($($type:ident: |$generator:pat_param| $schema:tt;)+) => {$(
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )+};
}

schemas! {
    Seconds: |_| {"type": "number", "minimum": 0, "maximum": limits::DURATION.as_secs()};
    Wait: |all| {"anyOf": [all.subschema_for::<Seconds>(), {"const": "forever"}]};
    Retries: |_| {"anyOf": [{"type": "integer", "minimum": 0, "maximum": u32::MAX}, {"const": "forever"}]};
    Timestamp: |_| {"type": "string", "format": "date-time"};
    Base64: |_| {"type": "string", "contentEncoding": "base64"};
    HeaderValue: |_| {"type": ["string", "number", "boolean"]};
    Recipient: |all| {"anyOf": [{"type": "string"}, all.subschema_for::<Agent>()]};
    Code: |_| {"type": "string", "enum": Vec::from_iter(Code::ALL.iter().map(|code| code.as_str()))};
}
