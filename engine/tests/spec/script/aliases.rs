//! The stable names that scripts use for ids, receipts and cursors.

use std::collections::BTreeMap;

use keelq_api::Uuid;

#[derive(Default)]
pub struct Aliases {
    ids: BTreeMap<String, Uuid>,
    names: BTreeMap<Uuid, String>,
    /// Each message's, in the order in which they were given out.
    receipts: BTreeMap<String, Vec<String>>,
    pub cursor: Option<String>,
}

impl Aliases {
    pub fn knows(&self, name: &str) -> bool {
        name == "unknown" || self.ids.contains_key(name)
    }

    /// Names an id, unless it has a name, which is then returned.
    pub fn name(&mut self, name: &str, id: Uuid) -> Option<&str> {
        if self.names.contains_key(&id) {
            return Some(&self.names[&id]);
        }
        self.ids.insert(name.into(), id);
        self.names.insert(id, name.into());
        None
    }

    pub fn id(&self, name: &str) -> Uuid {
        assert!(self.knows(name), "nothing is named {name}");
        self.ids.get(name).copied().unwrap_or_default()
    }

    pub fn note_receipt(&mut self, id: Uuid, receipt: &str) {
        let receipts = self.receipts.entry(self.names[&id].clone()).or_default();
        if !receipts.iter().any(|known| known == receipt) {
            receipts.push(receipt.into());
        }
    }

    /// The receipt that `a` or `a@2` stands for. Any other text stands for itself.
    pub fn receipt(&self, alias: &str) -> String {
        let (name, number) = alias.split_once('@').map_or((alias, None), |(name, number)| (name, Some(number)));
        let Some(receipts) = self.receipts.get(name) else { return alias.into() };
        receipts[number.map_or(receipts.len(), |number| number.parse().unwrap()) - 1].clone()
    }

    /// Text with names in place of ids and receipts.
    pub fn disguise(&self, text: &str) -> String {
        let mut text = text.replace(&Uuid::nil().to_string(), "unknown");
        for (id, name) in &self.names {
            text = text.replace(&id.to_string(), name);
        }
        for (name, receipts) in &self.receipts {
            for (index, receipt) in receipts.iter().enumerate() {
                text = text.replace(receipt, &format!("{name}@{}", index + 1));
            }
        }
        text
    }
}
