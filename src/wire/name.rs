/// The labels of an uncompressed name, from the left.
pub fn labels(name: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    suffixes(name).filter_map(|suffix| suffix.get(1..=usize::from(suffix[0]))).filter(|label| !label.is_empty())
}

/// An uncompressed name and each of its ancestors, down to the root.
pub fn suffixes(name: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    fn non_empty(rest: &[u8]) -> Option<&[u8]> {
        (!rest.is_empty()).then_some(rest)
    }
    std::iter::successors(non_empty(name), |name| non_empty(name.get(1 + usize::from(name[0])..)?))
}
