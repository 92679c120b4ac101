//! Reads the checkpoints of other releases, and those that are partly unreadable.

use std::collections::BTreeSet;

use serde_json::{Value, json};

/// Raise this when a stored field changes its form or meaning, and convert the earlier form in [`upgrade`].
pub(super) const VERSION: u64 = 2;

/// Brings a checkpoint to the present version. One without a version is of version 1.
pub(super) fn upgrade(mut stored: Value) -> Result<Value, String> {
    match stored.as_object().ok_or("it is no JSON object")?.get("version").map_or(Some(1), Value::as_u64) {
        Some(1) => {
            nest_region_states(&mut stored);
            Ok(stored)
        }
        Some(VERSION) => Ok(stored),
        _ => Err(format!("its version is {}, and this release reads up to {VERSION}", stored["version"])),
    }
}

/// In version 1, an entry of a process's region table had its state beside its index.
fn nest_region_states(stored: &mut Value) {
    let running = stored.pointer_mut("/job/running").and_then(Value::as_object_mut);
    let tables = running.into_iter().flat_map(|all| all.values_mut());
    let tables = tables.filter_map(|process| process.pointer_mut("/place/table/marks/marks")?.as_array_mut());
    for entry in tables.flatten().filter(|entry| entry.is_object()) {
        let index = entry["index"].clone();
        *entry = json!({"index": index, "state": entry.take()});
    }
}

/// Copies each member of the object at `path` from `stored` into `whole`, unless that makes `whole` invalid.
/// The JSON pointers of the members that keep their fresh values go to `lost`.
pub(super) fn salvage(
    whole: &mut Value,
    stored: &Value,
    path: &str,
    divisible: &[&str],
    is_valid: &impl Fn(&Value) -> bool,
    lost: &mut Vec<String>,
) {
    let objects = [&*whole, stored].into_iter().filter_map(|value| value.pointer(path)?.as_object());
    for key in objects.flat_map(|object| object.keys().cloned()).collect::<BTreeSet<_>>() {
        let replace = |whole: &mut Value, member: Option<Value>| {
            let object = whole.pointer_mut(path)?.as_object_mut()?;
            match member {
                Some(member) => object.insert(key.clone(), member),
                None => object.remove(&key),
            }
        };
        let (member, path) =
            (stored.pointer(path).and_then(|object| object.get(&key)), format!("{path}/{key}"));
        let fresh = replace(whole, member.cloned());
        if !is_valid(whole) {
            replace(whole, fresh);
            match member.is_some_and(Value::is_object) && divisible.contains(&path.as_str()) {
                true => salvage(whole, stored, &path, divisible, is_valid, lost),
                false => lost.push(path),
            }
        }
    }
}
