//! Finds keys in the schema, and the likely one for a key that it lacks.

use std::sync::LazyLock;

use super::{
    Config,
    kind::{Key, Kind},
};

/// The keys that take values, by their dotted path, in which a repeated table has no index.
pub static KEYS: LazyLock<Vec<(String, Key)>> = LazyLock::new(|| flatten("", Config::KEYS));

fn flatten(table: &str, keys: &[Key]) -> Vec<(String, Key)> {
    let mut flat = Vec::new();
    for key in keys {
        let path = join(table, key.name);
        match key.kind {
            Kind::Table(inner) | Kind::Tables(inner) => flat.extend(flatten(&path, inner)),
            _ => flat.push((path, *key)),
        }
    }
    flat
}

/// The dotted path of `name` in `table`. The top level is "".
pub(super) fn join(table: &str, name: &str) -> String {
    if table.is_empty() {
        name.into()
    } else {
        format!("{table}.{name}")
    }
}

/// The tables that may be written many times, as `[[name]]`.
pub(super) fn repeated() -> impl Iterator<Item = &'static str> {
    Config::KEYS
        .iter()
        .filter(|key| matches!(key.kind, Kind::Tables(_)))
        .map(|key| key.name)
}

/// The keys of a table that repeats.
pub(super) fn members(table: &str) -> &'static [Key] {
    match Config::KEYS.iter().find(|key| key.name == table) {
        Some(Key {
            kind: Kind::Tables(members),
            ..
        }) => members,
        _ => &[],
    }
}

pub(super) fn repeats(table: &str) -> bool {
    repeated().any(|name| name == table)
}

/// What one of a repeated table is called, such as "zone".
pub(super) fn singular(table: &str) -> &str {
    table.strip_suffix('s').unwrap_or(table)
}

/// How a table's heading is written in a file.
pub(super) fn heading(table: &str) -> String {
    if repeats(table) {
        format!("[[{table}]]")
    } else {
        format!("[{table}]")
    }
}

/// The likely fix for a key that `table` does not have.
pub(super) fn advise_on_unknown(table: &str, keys: &[Key], name: &str) -> String {
    let name = name.to_ascii_lowercase().replace('-', "_");
    let members: Vec<_> = keys.iter().map(|key| key.name).collect();
    if name == "token" || name.ends_with("_token") {
        return "put the token in a file and name it with token_file under [zones.consul]".into();
    }
    if name == "consul" {
        return "write [zones.consul], below the [[zones]] that it belongs to".into();
    }
    let homes = headings_with_key(&name);
    match closest(&name, &members) {
        Some(member) if member == name || homes.is_empty() => format!("did you mean {member}?"),
        _ if !homes.is_empty() => format!("it belongs under {}", homes.join(" or ")),
        _ if table.is_empty() => format!("the tables are {}", members.join(", ")),
        _ => format!("{} takes {}", heading(table), members.join(", ")),
    }
}

/// The heading of each table that has a key of this name.
fn headings_with_key(name: &str) -> Vec<String> {
    let mut headings = Vec::new();
    for (path, _) in KEYS.iter() {
        if let Some((table, key)) = path.rsplit_once('.')
            && key == name
        {
            headings.push(heading(table));
        }
    }
    headings
}

/// The known word that `typed` is most likely a typing mistake for.
pub(super) fn closest<'a>(typed: &str, known: &[&'a str]) -> Option<&'a str> {
    const LONGEST_TYPO: usize = 64;
    const LEAST_SIMILARITY: f64 = 0.82;
    if typed.len() > LONGEST_TYPO {
        return None;
    }
    known
        .iter()
        .map(|&word| (strsim::jaro_winkler(typed, word), word))
        .filter(|(similarity, _)| *similarity > LEAST_SIMILARITY)
        .max_by(|(a, _), (b, _)| a.total_cmp(b))
        .map(|(_, word)| word)
}
