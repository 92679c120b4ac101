//! Paged lists. A token holds the last key sent, so that what comes or goes between two pages
//! makes nothing else repeat or vanish.

use prost::Message;
use tonic::Status;

const DEFAULT_SIZE: usize = 100;
const MAX_SIZE: usize = 1000;
/// A page ends once it has this many bytes, well under the 4 MiB that clients accept by default.
const FULL_BYTES: usize = 1 << 20;

pub struct Page<'a> {
    list: &'static str,
    pub size: usize,
    /// The last key of the page before.
    pub after: Option<&'a str>,
    /// Items past this key may be missing, so the page must not go further, and the next goes on from it.
    pub stop: Option<String>,
}

impl<'a> Page<'a> {
    pub fn new(list: &'static str, size: i32, token: &'a str) -> Result<Self, Status> {
        let size = match usize::try_from(size) {
            Ok(0) => DEFAULT_SIZE,
            Ok(size) => size.min(MAX_SIZE),
            Err(_) => return Err(Status::invalid_argument("page_size is negative; give 0 for the default")),
        };
        let after = token.strip_prefix(list).and_then(|rest| rest.strip_prefix('/'));
        if after.is_none() && !token.is_empty() {
            return Err(Status::invalid_argument(format!(
                "page_token did not come from a list of {list}; leave it empty for the first page"
            )));
        }
        Ok(Self { list, size, after, stop: None })
    }

    /// The page of `items`, in the order of their unique keys, and the next page's token.
    pub fn of<T, M: Message>(
        self,
        items: impl Iterator<Item = (String, T)>,
        convert: impl Fn(T) -> M,
    ) -> (Vec<M>, String) {
        let items = items.filter(|(key, _)| Some(key.as_str()) > self.after);
        let mut items: Vec<_> =
            items.filter(|(key, _)| self.stop.as_ref().is_none_or(|stop| key <= stop)).collect();
        items.sort_by(|one, other| one.0.cmp(&other.0));
        let (mut messages, mut bytes, mut last) = (Vec::new(), 0, String::new());
        for (key, item) in items {
            if messages.len() == self.size || bytes >= FULL_BYTES {
                return (messages, format!("{}/{last}", self.list));
            }
            let message = convert(item);
            bytes += message.encoded_len();
            messages.push(message);
            last = key;
        }
        (messages, self.stop.map(|stop| format!("{}/{stop}", self.list)).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(names: &[&str], size: i32, token: &str) -> (Vec<String>, String) {
        Page::new("names", size, token)
            .unwrap()
            .of(names.iter().map(|&name| (name.into(), name)), String::from)
    }

    #[test]
    fn a_change_between_pages_neither_repeats_nor_skips() {
        let (first, token) = page(&["d", "b", "c", "e"], 2, "");
        assert_eq!(first, ["b", "c"]);
        assert_eq!(page(&["a", "d", "e"], 2, &token), (vec!["d".into(), "e".into()], String::new()));
    }

    #[test]
    fn large_items_make_short_pages() {
        let items = (0..5).map(|number| (number.to_string(), ()));
        let (messages, token) = Page::new("names", 0, "").unwrap().of(items, |()| "x".repeat(FULL_BYTES / 2));
        assert_eq!((messages.len(), token.as_str()), (2, "names/1"));
    }
}
