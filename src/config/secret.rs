//! Recognises text that may be a secret, so that no message repeats it.

use std::path::Path;

/// Whether text looks like a credential, or like the key of one.
pub(super) fn may_hold_secret(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let has_userinfo = lower
        .split_once('@')
        .is_some_and(|(before, _)| before.contains(':'));
    let words = ["token", "secret", "password", "private key"];
    has_userinfo || words.iter().any(|word| lower.contains(word)) || holds_token(text)
}

/// Whether a path names no file, and ends in what looks like the secret that the file should hold.
pub fn is_pasted_secret(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_pem = path.to_string_lossy().contains("-----BEGIN");
    (is_pem || holds_token(&name)) && !path.exists()
}

/// Consul's tokens are UUIDs, but one that an operator chose may be any random text.
pub(super) fn holds_token(text: &str) -> bool {
    const SHORTEST: usize = 20;
    const FEWEST_DIGITS: usize = 4;
    let is_uuid = |word: &str| {
        let groups = word.split('-').map(str::len);
        groups.eq([8, 4, 4, 4, 12])
    };
    let is_random = |word: &str| {
        word.len() >= SHORTEST && word.matches(char::is_numeric).count() >= FEWEST_DIGITS
    };
    let mut hex_words = text.split(|c: char| !c.is_ascii_hexdigit() && c != '-');
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric());
    hex_words.any(is_uuid) || words.any(is_random)
}
