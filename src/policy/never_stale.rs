//! The services and prepared queries for which an old answer is worse than none.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::consul_name::ConsulName;

/// A zone's `never_stale` list: names in which `*` stands for any text.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NeverStale {
    /// In lower case.
    patterns: Arc<[String]>,
}

impl NeverStale {
    pub fn new(patterns: &[impl AsRef<str>]) -> Self {
        let lower = patterns
            .iter()
            .map(|pattern| pattern.as_ref().to_ascii_lowercase());
        Self {
            patterns: lower.collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether `name`, in any spelling, asks for a listed service or prepared query of `zone`.
    /// Both are in wire form and lower case.
    pub fn covers(&self, name: &[u8], zone: &[u8]) -> bool {
        if self.is_empty() {
            return false;
        }
        let Some(name) = ConsulName::parse(name, zone) else {
            return false;
        };
        if !name.is_prepared_query() {
            return name.service().is_some_and(|service| self.lists(service));
        }
        if let Some((query, _)) = name.rfc_2782() {
            return self.lists(query);
        }
        // A prepared query's name may contain dots.
        let mut dotted = ArrayVec::<u8, 255>::new();
        for label in name.subject() {
            if !dotted.is_empty() {
                dotted.push(b'.');
            }
            dotted.extend(label.iter().copied());
        }
        self.lists(&dotted)
    }

    fn lists(&self, subject: &[u8]) -> bool {
        self.patterns
            .iter()
            .any(|pattern| matches_pattern(pattern, subject))
    }
}

fn matches_pattern(pattern: &str, text: &[u8]) -> bool {
    let Some((first, after_first)) = pattern.split_once('*') else {
        return pattern.as_bytes() == text;
    };
    let (middle, last) = after_first.rsplit_once('*').unwrap_or(("", after_first));
    let Some(rest) = text.strip_prefix(first.as_bytes()) else {
        return false;
    };
    let Some(mut rest) = rest.strip_suffix(last.as_bytes()) else {
        return false;
    };
    for part in middle.split('*').filter(|part| !part.is_empty()) {
        let mut windows = rest.windows(part.len());
        match windows.position(|window| window == part.as_bytes()) {
            Some(start) => rest = &rest[start + part.len()..],
            None => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::DomainName;

    #[test]
    fn covers_every_spelling_of_what_is_listed_and_nothing_else() {
        let list = NeverStale::new(&["PG", "vault*", "*-db-*-rw", "geo.cache", "a*a"]);
        let covers = |relative: &str| {
            let name: DomainName = format!("{relative}.consul").parse().unwrap();
            list.covers(name.wire(), b"\x06consul\0")
        };
        let listed = "pg.service primary.pg.service.dc2 _pg._tcp _pg._primary.service pg.connect pg.query \
            _pg._tcp.query vault.service vault-eu.service x-db-1-rw.service geo.cache.query.dc1 aa.service";
        for name in listed.split(' ') {
            assert!(covers(name), "{name}");
        }
        let others = "pg2.service pg.web.service pg.node my-vault.service x-db-rw.service geo.cache.service \
            x.pg.query a.service service";
        for name in others.split(' ') {
            assert!(!covers(name), "{name}");
        }
    }
}
