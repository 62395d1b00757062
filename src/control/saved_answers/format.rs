//! The two files. Each has a line of JSON, and then answers as protobuf messages behind their lengths.
//!
//! `answers` is written whole, and ends with a CRC-32 of it all. `answers.changes` holds what has changed since, and
//! grows: there the CRC-32 so far follows each answer, so that a crash costs only the one that it cut short.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{clock::Timestamp, source::ZoneSource};
use crate::{
    backend::Health,
    engine::{Freshness, SavedAs, StoredAnswer},
    host::StateFile,
    policy::DomainName,
};

const VERSION: u32 = 1;
/// Room for tens of thousands of zones.
const MAX_HEADER_BYTES: u64 = 16 << 20;
/// A record holds two DNS messages at most.
const MAX_RECORD_BYTES: usize = 1 << 18;
const CHECKSUM_BYTES: u64 = 4;
/// A record gives its health, and what it is saved as, by a position in these lists.
const HEALTHS: [Health; 5] = [
    Health::Good,
    Health::Stale,
    Health::Returning,
    Health::Wrong,
    Health::Silent,
];
const SAVED_AS: [SavedAs; 4] = [
    SavedAs::Ordinary,
    SavedAs::Removal,
    SavedAs::Outdated,
    SavedAs::Complete,
];
const DAMAGED: &str = "it is damaged or cut short";

pub(super) fn file_in(state_dir: &Path) -> StateFile {
    StateFile::new(state_dir, "answers", "last good answers", VERSION)
}

pub(super) fn changes_in(state_dir: &Path) -> StateFile {
    StateFile::new(
        state_dir,
        "answers.changes",
        "changes to the last good answers",
        VERSION,
    )
}

#[derive(Serialize, Deserialize)]
struct FileHeader {
    saved: Timestamp,
    zones: Vec<ZoneSource>,
}

#[derive(Message)]
struct SavedRecord {
    /// A position in the header's zones.
    #[prost(uint32, tag = 1)]
    zone: u32,
    /// The age at the header's time, which is negative for an answer that came while the file was written.
    #[prost(sint64, tag = 2)]
    age_micros: i64,
    #[prost(string, tag = 3)]
    backend: String,
    #[prost(uint32, tag = 4)]
    health: u32,
    #[prost(bytes = "vec", tag = 5)]
    query: Vec<u8>,
    #[prost(bytes = "vec", tag = 6)]
    message: Vec<u8>,
    /// The time since a client last asked for the answer, less its age. Negative if a client has asked since it came.
    #[prost(sint64, tag = 7)]
    extra_idle_micros: i64,
    #[prost(uint32, tag = 8)]
    saved_as: u32,
    /// How long before its query the answer's catalog was last known to be current. Without it, the health decides.
    #[prost(uint64, optional, tag = 9)]
    lag_micros: Option<u64>,
}

pub(super) struct Writer<W> {
    out: W,
    checksum: crc32fast::Hasher,
    zones: HashMap<DomainName, u32>,
    began: Instant,
}

impl<W: Write> Writer<W> {
    pub fn begin(file: &StateFile, out: W, zones: &[ZoneSource]) -> io::Result<Self> {
        let positions = zones
            .iter()
            .map(|zone| zone.name.clone())
            .zip(0..)
            .collect();
        let mut writer = Self {
            out,
            checksum: crc32fast::Hasher::new(),
            zones: positions,
            began: Instant::now(),
        };
        let mut line = Vec::new();
        file.write_json_line(
            &mut line,
            &FileHeader {
                saved: Timestamp::now(),
                zones: zones.to_vec(),
            },
        )?;
        writer.write(&line)?;
        Ok(writer)
    }

    /// `now` is the moment of the answer's age. When the file is read, a later answer replaces an earlier one.
    /// Returns false, and writes nothing, if the header lacks the answer's zone.
    fn append(&mut self, answer: StoredAnswer, now: Instant) -> io::Result<bool> {
        let Some(&zone) = self.zones.get(&answer.zone) else {
            return Ok(false);
        };
        let age = answer.age.as_micros() as i64;
        let record = SavedRecord {
            zone,
            age_micros: age - (now - self.began).as_micros() as i64,
            backend: answer.backend.to_string(),
            health: position_of(answer.health, &HEALTHS),
            query: answer.query,
            message: answer.message,
            extra_idle_micros: answer.idle.as_micros() as i64 - age,
            saved_as: position_of(answer.saved_as, &SAVED_AS),
            lag_micros: answer.lag.map(|lag| lag.as_micros() as u64),
        };
        let bytes = record.encode_to_vec();
        self.write(&(bytes.len() as u32).to_be_bytes())?;
        self.write(&bytes)?;
        Ok(true)
    }

    pub fn append_all(
        &mut self,
        answers: impl IntoIterator<Item = StoredAnswer>,
        now: Instant,
    ) -> io::Result<()> {
        for answer in answers {
            self.append(answer, now)?;
        }
        Ok(())
    }

    /// For the file of changes.
    pub fn append_change(&mut self, answer: StoredAnswer, now: Instant) -> io::Result<()> {
        if self.append(answer, now)? {
            self.write_checksum()?;
        }
        Ok(())
    }

    pub fn output(&mut self) -> &mut W {
        &mut self.out
    }

    pub fn write_checksum(&mut self) -> io::Result<()> {
        let checksum = self.checksum.clone().finalize();
        self.out.write_all(&checksum.to_be_bytes())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.out.write_all(bytes)
    }
}

fn position_of<T: PartialEq>(value: T, list: &[T]) -> u32 {
    list.iter().take_while(|listed| **listed != value).count() as u32
}

/// What a file is read for: only the answers of these zones, with their ages at this moment.
#[derive(Clone, Copy)]
pub(super) struct Present<'a> {
    pub zones: &'a [ZoneSource],
    pub now: &'a Timestamp,
}

/// Turns a file's records into answers.
struct RecordReader {
    header_line: Vec<u8>,
    /// The header's zones. `None` for one that is gone, or now points elsewhere.
    zones: Vec<Option<DomainName>>,
    micros_since_header: i64,
}

impl RecordReader {
    fn begin(file: &StateFile, input: impl BufRead, present: Present<'_>) -> Result<Self> {
        let mut header_line = Vec::new();
        input
            .take(MAX_HEADER_BYTES)
            .read_until(b'\n', &mut header_line)?;
        let header: FileHeader = file.parse_json(str::from_utf8(&header_line).context(DAMAGED)?)?;
        let current: HashMap<_, _> = present
            .zones
            .iter()
            .map(|zone| (&zone.name, zone))
            .collect();
        let name_if_kept = |saved: &ZoneSource| {
            let zone = current.get(&saved.name)?;
            if zone.has_same_data_as(saved) {
                Some(saved.name.clone())
            } else {
                None
            }
        };
        let since_header = present.now.since(&header.saved);
        Ok(Self {
            header_line,
            zones: header.zones.iter().map(name_if_kept).collect(),
            micros_since_header: since_header.as_micros().try_into().unwrap_or(i64::MAX),
        })
    }

    /// `None` if the record's zone is not kept.
    fn decode(&self, bytes: &[u8]) -> Result<Option<StoredAnswer>> {
        let record = SavedRecord::decode(bytes).context(DAMAGED)?;
        let Some(zone) = self.zones.get(record.zone as usize).context(DAMAGED)? else {
            return Ok(None);
        };
        let duration = |micros: i64| Duration::from_micros(micros.try_into().unwrap_or(0));
        let age = record.age_micros.saturating_add(self.micros_since_header);
        Ok(Some(StoredAnswer {
            zone: zone.clone(),
            query: record.query,
            message: record.message,
            age: duration(age),
            idle: duration(age.saturating_add(record.extra_idle_micros)),
            backend: record.backend.parse().context(DAMAGED)?,
            health: *HEALTHS.get(record.health as usize).context(DAMAGED)?,
            lag: record.lag_micros.map(Duration::from_micros),
            saved_as: *SAVED_AS.get(record.saved_as as usize).context(DAMAGED)?,
            freshness: Freshness::LastGood,
        }))
    }
}

/// Passes on each answer of the whole file. A damaged file passes on none.
pub(super) fn read(
    file: &StateFile,
    opened: File,
    present: Present<'_>,
    mut visit: impl FnMut(StoredAnswer),
) -> Result<()> {
    let checked_bytes = opened.metadata()?.len().saturating_sub(CHECKSUM_BYTES);
    let mut input = BufReader::with_capacity(1 << 16, opened);
    // Before the checksum, which a later version may compute differently.
    let reader = RecordReader::begin(file, &mut input, present)?;
    input.rewind()?;
    ensure!(has_right_checksum(&mut input, checked_bytes)?, DAMAGED);

    let header_bytes = reader.header_line.len() as u64;
    input.seek(io::SeekFrom::Start(header_bytes))?;
    let mut records = input.take(checked_bytes.saturating_sub(header_bytes));
    while records.limit() > 0 {
        if let Some(answer) = reader.decode(&read_record(&mut records)?)? {
            visit(answer);
        }
    }
    Ok(())
}

/// Passes on each answer of the file of changes, up to the first that is not whole.
pub(super) fn read_changes(
    file: &StateFile,
    opened: File,
    present: Present<'_>,
    mut visit: impl FnMut(StoredAnswer),
) -> Result<()> {
    let mut input = BufReader::new(opened);
    let reader = RecordReader::begin(file, &mut input, present)?;
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&reader.header_line);
    while let Ok(bytes) = read_record(&mut input) {
        checksum.update(&(bytes.len() as u32).to_be_bytes());
        checksum.update(&bytes);
        if read_u32(&mut input).ok() != Some(checksum.clone().finalize()) {
            break;
        }
        if let Some(answer) = reader.decode(&bytes)? {
            visit(answer);
        }
    }
    Ok(())
}

fn read_record(input: &mut impl Read) -> Result<Vec<u8>> {
    let length = read_u32(input).context(DAMAGED)? as usize;
    ensure!(length <= MAX_RECORD_BYTES, DAMAGED);
    let mut bytes = vec![0; length];
    input.read_exact(&mut bytes).context(DAMAGED)?;
    Ok(bytes)
}

fn has_right_checksum(input: &mut impl BufRead, checked_bytes: u64) -> io::Result<bool> {
    let (mut checked, mut checksum) = (input.take(checked_bytes), crc32fast::Hasher::new());
    while let chunk @ [_, ..] = checked.fill_buf()? {
        let length = chunk.len();
        checksum.update(chunk);
        checked.consume(length);
    }
    Ok(read_u32(input)? == checksum.finalize())
}

fn read_u32(input: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_be_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use hickory_proto::op::Message;

    use super::*;

    const SAMPLE: &[u8] = include_bytes!("../../../tests/samples/answers");
    const CHANGES_SAMPLE: &[u8] = include_bytes!("../../../tests/samples/answers.changes");

    /// What a file with these bytes holds for the default zone, one minute after the sample was saved.
    fn read_bytes(bytes: &[u8]) -> (Result<()>, Vec<StoredAnswer>) {
        let folder = tempfile::tempdir().unwrap();
        let file = file_in(folder.path());
        fs::write(file.path(), bytes).unwrap();
        let line = SAMPLE.split(|&byte| byte == b'\n').next().unwrap();
        let mut now = serde_json::from_slice::<serde_json::Value>(line).unwrap()["saved"].take();
        now["uptime_ms"] = (now["uptime_ms"].as_u64().unwrap() + 60_000).into();
        let (zones, now) = (
            [ZoneSource::of(&Default::default())],
            serde_json::from_value(now).unwrap(),
        );
        let mut answers = Vec::new();
        (
            read(
                &file,
                File::open(file.path()).unwrap(),
                Present {
                    zones: &zones,
                    now: &now,
                },
                |answer| answers.push(answer),
            ),
            answers,
        )
    }

    #[test]
    fn version_1_still_opens() {
        let (result, answers) = read_bytes(SAMPLE);
        result.unwrap();
        let [answer] = &answers[..] else {
            panic!("{answers:?}")
        };
        assert_eq!(
            (
                answer.zone.as_str(),
                answer.health,
                answer.age.as_secs() / 10
            ),
            ("consul", Health::Good, 6)
        );
        assert_eq!(answer.backend.to_string(), "127.0.0.1:8600");
        assert_eq!(
            Message::from_vec(&answer.query).unwrap().queries[0]
                .name
                .to_string(),
            "web.service.consul."
        );
        assert_eq!(
            Message::from_vec(&answer.message).unwrap().answers[0]
                .data
                .ip_addr(),
            Some([10, 1, 0, 7].into())
        );
    }

    #[test]
    fn an_answers_lag_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let (mut answer, lag) = (read_bytes(SAMPLE).1.remove(0), Duration::from_secs(7));
        assert_eq!(answer.lag.replace(lag), None);
        let zones = [ZoneSource::of(&Default::default())];
        let mut writer = Writer::begin(&file_in(folder.path()), Vec::new(), &zones).unwrap();
        writer.append_all([answer], Instant::now()).unwrap();
        writer.write_checksum().unwrap();
        assert_eq!(read_bytes(writer.output()).1[0].lag, Some(lag));
    }

    /// The names, and what each is saved as, in a file of changes with these bytes.
    fn read_changed(bytes: &[u8]) -> Vec<(String, SavedAs)> {
        let folder = tempfile::tempdir().unwrap();
        let file = changes_in(folder.path());
        fs::write(file.path(), bytes).unwrap();
        let line = CHANGES_SAMPLE.split(|&byte| byte == b'\n').next().unwrap();
        let header: FileHeader = serde_json::from_slice(line).unwrap();
        let present = Present {
            zones: &header.zones,
            now: &header.saved,
        };
        let mut changes = Vec::new();
        let _ = read_changes(&file, File::open(file.path()).unwrap(), present, |answer| {
            let name = Message::from_vec(&answer.query).unwrap().queries[0]
                .name
                .to_string();
            changes.push((name, answer.saved_as));
        });
        changes
    }

    #[test]
    fn version_1_of_the_changes_still_opens_and_damage_costs_only_what_follows_it() {
        let whole = read_changed(CHANGES_SAMPLE);
        assert_eq!(whole.len(), 2);
        assert!(whole.contains(&("web.service.consul.".into(), SavedAs::Complete)));
        assert!(whole.contains(&("db.service.consul.".into(), SavedAs::Removal)));
        assert_eq!(
            read_changed(&CHANGES_SAMPLE[..CHANGES_SAMPLE.len() - 1]),
            whole[..1]
        );
        for at in 0..CHANGES_SAMPLE.len() {
            let mut flipped = CHANGES_SAMPLE.to_vec();
            flipped[at] ^= 1 << (at % 8);
            for bytes in [&CHANGES_SAMPLE[..at], &flipped] {
                let read = read_changed(bytes);
                assert!(read.len() < 2 && whole.starts_with(&read), "at byte {at}");
            }
        }
    }

    #[test]
    fn any_cut_or_flipped_bit_yields_an_error_and_no_answer() {
        for at in 0..SAMPLE.len() {
            let mut flipped = SAMPLE.to_vec();
            flipped[at] ^= 1 << (at % 8);
            for bytes in [&SAMPLE[..at], &flipped] {
                let (result, answers) = read_bytes(bytes);
                assert!(result.is_err() && answers.is_empty(), "at byte {at}");
            }
        }
    }
}
