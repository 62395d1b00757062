//! The names that the load asks for. All the questions of one set have the same length.

use crate::dns;

pub struct Names {
    /// What follows the numbered label in each zone's questions.
    endings: Vec<Vec<u8>>,
    distinct: Option<u64>,
    asked: u64,
}

impl Names {
    /// Names that never repeat, spread evenly over `zones`.
    pub fn new_each_time(zones: &[String]) -> Self {
        let ending = |zone| {
            let labels = dns::labels(&format!("service.{zone}"));
            [&labels[..], &dns::QUESTION_END].concat()
        };
        Self { endings: zones.iter().map(ending).collect(), distinct: None, asked: 0 }
    }

    /// The same `distinct` names over and over.
    pub fn repeating(zones: &[String], distinct: u64) -> Self {
        Self { distinct: Some(distinct), ..Self::new_each_time(zones) }
    }

    pub fn next_number(&mut self) -> u64 {
        self.asked += 1;
        // A prime stride visits every name of the set, but not in the order of its neighbours.
        self.distinct.map_or(self.asked, |distinct| self.asked * 7919 % distinct)
    }

    pub fn write_question(&self, number: u64, out: &mut Vec<u8>) {
        let digit = |place: u64| b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
        out.extend([9, b'n']);
        out.extend([7, 6, 5, 4, 3, 2, 1, 0].map(digit));
        out.extend(&self.endings[number as usize % self.endings.len()]);
    }
}
