//! Puts problems into words, each with its file and line, or its variable.

use std::{cell::OnceCell, collections::HashMap, fmt::Write, path::Path};

use super::{
    file::{File, Lines},
    layer::ValueOrigin,
    problem::{KeyPath, Problem},
};

/// How many problems one message lists.
pub(super) const SHOWN: usize = 20;

/// Where a setting was written, and the path that it has there.
pub(super) struct Place {
    /// `None` for a default.
    pub origin: Option<ValueOrigin>,
    pub path: KeyPath,
}

/// A problem whose source is known.
pub(super) struct ConfigFault {
    pub problem: Problem,
    pub place: Place,
    /// The place of the setting that this setting clashes with.
    pub other: Option<Place>,
}

impl ConfigFault {
    /// A problem that `origin` has by itself.
    pub fn of(origin: ValueOrigin, problem: Problem) -> Self {
        let place = Place {
            origin: Some(origin),
            path: problem.path.clone(),
        };
        Self {
            problem,
            place,
            other: None,
        }
    }
}

/// Finding a line takes a second parse, so only the files that have a problem are parsed again.
pub(super) struct Report<'a> {
    files: &'a [File],
    positions: HashMap<&'a Path, usize>,
    lines: Vec<OnceCell<Lines<'a>>>,
}

impl<'a> Report<'a> {
    pub fn new(files: &'a [File]) -> Self {
        Self {
            files,
            positions: files.iter().map(|file| &*file.path).zip(0..).collect(),
            lines: files.iter().map(|_| OnceCell::new()).collect(),
        }
    }

    /// One error that lists the first [`SHOWN`] of `count` problems, in the files' order.
    pub fn refusal(&self, mut faults: Vec<ConfigFault>, count: usize) -> anyhow::Error {
        if let [only] = faults.as_slice() {
            return anyhow::Error::msg(self.describe(only));
        }
        faults.sort_by_cached_key(|fault| {
            let file = self.file_of(&fault.place).unwrap_or(usize::MAX);
            (file, self.line_of(&fault.place))
        });
        let mut text = format!("the configuration has {count} problems:");
        for fault in faults.iter().take(SHOWN) {
            let _ = write!(text, "\n  {}", self.describe(fault));
        }
        if count > SHOWN {
            let _ = write!(text, "\n  and {} more", count - SHOWN);
        }
        anyhow::Error::msg(text)
    }

    pub fn describe(&self, fault: &ConfigFault) -> String {
        let mut problem = fault.problem.clone();
        problem.path = fault.place.path.clone();
        if let Some(other) = &fault.other {
            let _ = write!(problem.advice, " (the other: {})", self.name(other));
        }
        problem.describe(&self.name(&fault.place))
    }

    fn name(&self, place: &Place) -> String {
        match (&place.origin, self.line_of(place)) {
            (Some(ValueOrigin::File(path)), Some(line)) => {
                format!("{}, line {line}", path.display())
            }
            (Some(ValueOrigin::File(path)), None) => path.display().to_string(),
            (Some(name), _) => name.to_string(),
            (None, _) => "by default".into(),
        }
    }

    fn file_of(&self, place: &Place) -> Option<usize> {
        let path = place.origin.as_ref()?.file_path()?;
        self.positions.get(path).copied()
    }

    fn line_of(&self, place: &Place) -> Option<usize> {
        let file = self.file_of(place)?;
        let lines = self.lines[file].get_or_init(|| self.files[file].lines());
        lines.of(&place.path)
    }
}
