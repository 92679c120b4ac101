//! Messages with every field set, made from the schema so that they include each new field.

use gputally_proto::v1::DESCRIPTORS;
use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorSet};
use serde_json::{Value, json};

/// The JSON form of a message. Each integer is 3, each double 0.5, and each list has one item.
pub fn uniform(name: &str) -> Value {
    filled(name, &mut || (3, 0.5))
}

/// As [`uniform`], but no two numbers are equal. The doubles are below 1, and whole numbers of nanoseconds.
pub fn distinct(name: &str) -> Value {
    let mut count = 0;
    filled(name, &mut || {
        count += 1;
        (count, f64::from(count) / 512.0)
    })
}

fn filled(name: &str, next: &mut dyn FnMut() -> (u32, f64)) -> Value {
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap().file;
    let messages: Vec<_> = files.into_iter().flat_map(|file| file.message_type).collect();
    fill(&messages, name, next)
}

fn fill(messages: &[DescriptorProto], name: &str, next: &mut dyn FnMut() -> (u32, f64)) -> Value {
    let message = messages.iter().find(|message| message.name() == name).expect(name);
    let fields = message.field.iter().map(|field| {
        let type_name = field.type_name().rsplit('.').next().unwrap();
        let is_map = message.nested_type.iter().any(|entry| entry.name() == type_name);
        let value = match field.r#type() {
            _ if is_map => json!({"key": "value"}),
            Type::Message if type_name == "Timestamp" => json!("2030-01-01T00:00:00Z"),
            Type::Message => fill(messages, type_name, next),
            Type::Enum => json!(1),
            Type::Bool => json!(true),
            Type::String => json!(field.name()),
            Type::Double | Type::Float => json!(next().1),
            _ => json!(next().0),
        };
        let is_list = field.label() == Label::Repeated && !is_map;
        (field.json_name().to_owned(), if is_list { json!([value]) } else { value })
    });
    Value::Object(fields.collect())
}

/// Calls `visit` with the path and value of each scalar. A list's items share the list's path.
pub fn scalars(value: &mut Value, path: &str, visit: &mut dyn FnMut(&str, &mut Value)) {
    match value {
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(name, field)| scalars(field, &format!("{path}/{name}"), visit));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| scalars(item, path, visit)),
        scalar => visit(path, scalar),
    }
}

/// Leaves each `HostTime` with one of its two forms: exact useful and GPU runtime time, or bounds on them.
pub fn choose_host_form(value: &mut Value, is_certain: bool) {
    if let Some(host) = value.as_object_mut().filter(|fields| fields.contains_key("uncertain")) {
        let exact = ["usefulSeconds", "gpuRuntimeSeconds", "gpuRuntimeCalls"];
        host.retain(|name, _| if is_certain { name != "uncertain" } else { !exact.contains(&name.as_str()) });
        let parts = ["serialIdleSeconds", "imbalanceSeconds", "schedulingSeconds"];
        host["openmpSeconds"] =
            parts.map(|part| host["openmp"][part].as_f64().unwrap()).iter().sum::<f64>().into();
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|field| choose_host_form(field, is_certain)),
        Value::Array(items) => items.iter_mut().for_each(|item| choose_host_form(item, is_certain)),
        _ => {}
    }
}
