//! What a rank says of itself, as lines of fields with tabs between them, then an empty line and the report.

use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    /// The same in every process that knows this rank.
    pub name: u64,
    /// As users know it: "rank 3 on node17".
    pub title: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// `None` if any rank would do.
    pub on: Option<Rank>,
    /// Such as "a receive with tag 7".
    pub operation: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    pub rank: Rank,
    /// How long it has polled with nothing happening.
    pub idle: Duration,
    /// It is inside `MPI_Finalize`.
    pub is_ending: bool,
    /// At most one for each peer.
    pub waits: Vec<Wait>,
    /// Its queues, in words that follow its title.
    pub report: String,
}

fn field(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Rank {
    fn encode(&self) -> String {
        format!("{} {}", self.name, field(&self.title))
    }

    fn decode(text: &str) -> Option<Self> {
        let (name, title) = text.split_once(' ')?;
        Some(Self { name: name.parse().ok()?, title: title.into() })
    }
}

impl Answer {
    pub(crate) fn encode(&self) -> String {
        let line = |Wait { on, operation }: &Wait| {
            format!("{}\t{}\n", on.as_ref().map(Rank::encode).unwrap_or_default(), field(operation))
        };
        let waits: String = self.waits.iter().map(line).collect();
        format!("{}\t{}\t{}\n{waits}\n{}", self.idle.as_millis(), self.is_ending, self.rank.encode(), self.report)
    }

    /// The text is another process's, and may reach root's terminal, so control characters are dropped.
    pub(crate) fn decode(text: &str) -> Option<Self> {
        let text = text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "");
        let (head, report) = text.split_once("\n\n")?;
        let mut lines = head.lines();
        let mut fields = lines.next()?.split('\t');
        let (idle, is_ending) = (Duration::from_millis(fields.next()?.parse().ok()?), fields.next()?.parse().ok()?);
        let wait = |line: &str| {
            line.split_once('\t').map(|(on, operation)| Wait { on: Rank::decode(on), operation: operation.into() })
        };
        let (rank, waits) = (Rank::decode(fields.next()?)?, lines.map(wait).collect::<Option<_>>()?);
        Some(Self { rank, idle, is_ending, waits, report: report.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_survives_the_trip_but_for_control_characters() {
        let answer = |title: &str, report: &str| {
            let rank = Rank { name: u64::MAX, title: title.into() };
            let waits = [Some(rank.clone()), None].map(|on| Wait { on, operation: title.into() }).into();
            Answer { rank, idle: Duration::from_millis(1500), is_ending: true, waits, report: report.into() }
        };
        let decoded = Answer::decode(&answer("a\tb\n\nc", "one\n\n\x1btwo").encode());
        assert_eq!(decoded, Some(answer("a b  c", "one\n\ntwo")));
        assert_eq!([Answer::decode(""), Answer::decode("soon\ttrue\t1 a\n\n")], [None, None]);
    }
}
