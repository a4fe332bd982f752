//! Evaluates a condition in SQL's three values: `None` is unknown.

use std::cell::OnceCell;
use std::cmp::Ordering;

use keelq_api::Timestamp;
use serde_json::Value as Json;

use super::{Comparison, Expr, Field, Operand, Value};
use crate::model::{Content, Exception, Header, Time};

/// What a condition can ask about a message.
pub struct Facts<'a> {
    priority: i32,
    attempts: u32,
    enqueued: Time,
    content: &'a Content,
    exception: Option<&'a Exception>,
    /// Parsed only if it is asked for, and then once for all rules.
    json: OnceCell<Option<Json>>,
}

impl<'a> Facts<'a> {
    /// The facts of a message that nobody has tried yet.
    pub fn new(priority: i32, enqueued: Time, content: &'a Content) -> Self {
        Facts { priority, attempts: 0, enqueued, content, exception: None, json: OnceCell::new() }
    }

    pub fn with_history(self, attempts: u32, exception: Option<&'a Exception>) -> Self {
        Facts { attempts, exception, ..self }
    }

    fn get(&self, field: &Field) -> Option<Value<'_>> {
        let properties = &self.content.properties;
        Some(match field {
            Field::Priority => Value::Integer(self.priority.into()),
            Field::Attempts => Value::Integer(self.attempts.into()),
            Field::EnqueueTime => Value::Time(Timestamp::from(self.enqueued).0),
            Field::Correlation => Value::Text(properties.correlation.as_ref()?.into()),
            Field::OrderingKey => Value::Text(properties.ordering_key.as_ref()?.into()),
            Field::ExceptionReason => Value::Name(self.exception?.reason.as_str()),
            Field::ExceptionQueue => Value::Name(self.exception?.queue_name.as_str()),
            Field::ExceptionConsumer => Value::Name(self.exception?.consumer.as_ref()?.as_str()),
            Field::Header(name) => match &properties.headers.iter().find(|(other, _)| other == name)?.1 {
                Header::Text(text) => Value::Text(text.into()),
                Header::Integer(number) => Value::Integer(*number),
                Header::Float(number) => Value::Float(*number),
                Header::Bool(flag) => Value::Bool(*flag),
            },
            Field::Payload(path) => self.payload(path)?,
        })
    }

    fn payload(&self, path: &[String]) -> Option<Value<'_>> {
        let parse = || serde_json::from_slice(&self.content.payload).ok().filter(|_| self.content.properties.is_json);
        let mut json = self.json.get_or_init(parse).as_ref()?;
        for step in path {
            json = json.get(step).or_else(|| json.get(step.parse::<usize>().ok()?))?;
        }
        Some(match json {
            Json::Null => Value::Null,
            Json::Bool(flag) => Value::Bool(*flag),
            Json::Number(number) => number.as_i128().map(Value::Integer).or(number.as_f64().map(Value::Float))?,
            Json::String(text) => Value::Text(text.into()),
            Json::Array(_) | Json::Object(_) => Value::Composite,
        })
    }
}

impl Expr {
    pub(super) fn evaluate(&self, facts: &Facts) -> Option<bool> {
        match self {
            Expr::Or(parts) => any(parts.iter().map(|part| part.evaluate(facts))),
            Expr::And(parts) => any(parts.iter().map(|part| part.evaluate(facts).map(|is| !is))).map(|is| !is),
            Expr::Not(part) => part.evaluate(facts).map(|is| !is),
            Expr::Compare(left, comparison, right) => {
                compare(&left.value(facts), &right.value(facts)).map(|ordering| comparison.accepts(ordering))
            }
            Expr::In(left, list) => {
                let left = left.value(facts);
                any(list.iter().map(|item| compare(&left, &item.value(facts)).map(Ordering::is_eq)))
            }
            Expr::Like(operand, regex) => match operand.value(facts) {
                Value::Text(text) => Some(regex.is_match(&text)),
                Value::Name(name) => Some(regex.is_match(name) || regex.is_match(&name.to_ascii_lowercase())),
                _ => None,
            },
            Expr::IsNull(operand) => Some(operand.value(facts) == Value::Null),
        }
    }
}

impl Operand {
    fn value<'a>(&'a self, facts: &'a Facts) -> Value<'a> {
        match self {
            Operand::Literal(Value::Text(text)) => Value::Text(text.as_ref().into()),
            Operand::Literal(value) => value.clone(),
            Operand::Field(field) => facts.get(field).unwrap_or(Value::Null),
        }
    }
}

impl Comparison {
    fn accepts(self, ordering: Ordering) -> bool {
        match self {
            Comparison::Equal => ordering.is_eq(),
            Comparison::NotEqual => ordering.is_ne(),
            Comparison::Less => ordering.is_lt(),
            Comparison::LessOrEqual => ordering.is_le(),
            Comparison::Greater => ordering.is_gt(),
            Comparison::GreaterOrEqual => ordering.is_ge(),
        }
    }
}

fn any(parts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut result = Some(false);
    for part in parts {
        match part {
            Some(true) => return part,
            Some(false) => {}
            None => result = None,
        }
    }
    result
}

/// Values of different kinds are neither equal nor unequal.
fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        (Value::Integer(a), Value::Integer(b)) => Some(a.cmp(b)),
        (Value::Float(a), Value::Float(b)) => a.partial_cmp(b),
        (Value::Integer(a), Value::Float(b)) => (*a as f64).partial_cmp(b),
        (Value::Text(a), Value::Text(b)) => Some(a.cmp(b)),
        (Value::Name(a), Value::Name(b)) => Some(a.to_ascii_lowercase().cmp(&b.to_ascii_lowercase())),
        (Value::Name(a), Value::Text(b)) => compare(&Value::Name(a), &Value::Name(b)),
        (Value::Time(a), Value::Time(b)) => Some(a.cmp(b)),
        (Value::Float(_), Value::Integer(_)) | (Value::Text(_), Value::Name(_)) => {
            compare(right, left).map(Ordering::reverse)
        }
        _ => None,
    }
}
