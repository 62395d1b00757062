//! Gives an rpm the packager, group, build host and changelog that rpmlint demands and cargo-generate-rpm omits.

use std::env;

use anyhow::{Context, bail};
use rpm::{
    Header, HeaderEntry,
    IndexData::{I18NString, Int32, StringArray, StringTag},
    IndexTag, Package, SignatureHeaderBuilder,
};

fn main() -> anyhow::Result<()> {
    let [path, packager] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: add-rpm-tags FILE PACKAGER");
    };
    let mut package = Package::open(path).with_context(|| format!("cannot read {path}"))?;
    let metadata = &mut package.metadata;
    let (name, version, release) = (metadata.get_name()?, metadata.get_version()?, metadata.get_release()?);
    let added = [
        (IndexTag::RPMTAG_PACKAGER, StringTag(packager.clone())),
        (IndexTag::RPMTAG_GROUP, I18NString(vec!["System Environment/Daemons".into()])),
        // The real host's name would make the same commit give different packages.
        (IndexTag::RPMTAG_BUILDHOST, StringTag("reproducible".into())),
        (IndexTag::RPMTAG_CHANGELOGTIME, Int32(vec![metadata.get_build_time()?.try_into()?])),
        (IndexTag::RPMTAG_CHANGELOGNAME, StringArray(vec![format!("{packager} - {version}-{release}")])),
        (IndexTag::RPMTAG_CHANGELOGTEXT, StringArray(vec![format!("- Package {name} {version}.")])),
    ]
    .map(|(tag, data)| (tag as u32, data));

    let region = IndexTag::RPMTAG_HEADERIMMUTABLE;
    let mut entries = metadata.header.get_all_entries()?;
    entries.retain(|(tag, _)| *tag != region as u32 && added.iter().all(|(new, _)| new != tag));
    let entries = entries.into_iter().chain(added).map(|(tag, data)| HeaderEntry::new(tag, data));
    metadata.header = Header::from_entries(entries, region);

    let header = metadata.header_bytes()?;
    metadata.signature = SignatureHeaderBuilder::from_existing(&metadata.signature)?
        .calculate_digests(&header)
        .set_content_length((header.len() + package.payload.len()) as u64)
        .build()?;
    package.write_file(path).with_context(|| format!("cannot write {path}"))
}
