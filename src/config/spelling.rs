/// The known word that `typed` is most likely a typing mistake for.
pub(super) fn closest<'a>(typed: &str, known: &[&'a str]) -> Option<&'a str> {
    const LONGEST_TYPO: usize = 64;
    let scored = known
        .iter()
        .filter(|_| typed.len() <= LONGEST_TYPO)
        .map(|&name| (strsim::jaro_winkler(typed, name), name));
    scored
        .filter(|(score, _)| *score > 0.82)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}
