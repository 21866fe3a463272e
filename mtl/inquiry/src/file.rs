//! The two ends of a rank's memfd. It holds a version, a byte that says whose turn it is, and the latest answer.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fchmod};

use crate::answer::{Answer, Rank};

/// How `/proc/PID/fd` shows the file.
pub const LINK: &str = "/memfd:rustmx-why (deleted)";

const VERSION: &[u8] = b"rustmx-why 1";
const TURN: u64 = VERSION.len() as u64;
const TEXT: u64 = TURN + 1;
const ASKED: u8 = b'?';
const ANSWERED: u8 = b'=';
/// Room for a rank that waits for 100,000 others.
const LONGEST: u64 = 16 << 20;

/// `None` unless the file is such a memfd. A program may have closed ours, and opened its own under that number.
fn turn(file: &File) -> Option<u8> {
    let mut head = [0; TEXT as usize];
    file.read_exact_at(&mut head, 0).ok()?;
    head.strip_prefix(VERSION).map(|turn| turn[0])
}

/// The rank's end.
pub struct Answerer {
    file: File,
    rank: Rank,
    /// Says whether the rank is inside `MPI_Finalize`.
    is_ending: fn() -> bool,
}

impl Answerer {
    pub fn new(rank: Rank, is_ending: fn() -> bool) -> io::Result<Self> {
        let file = File::from(memfd_create(c"rustmx-why", MFdFlags::MFD_CLOEXEC)?);
        fchmod(&file, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let answerer = Self { file, rank, is_ending };
        // So that a rank which never answers can still be named.
        answerer.answer(Answer::default())?;
        answerer.file.write_all_at(VERSION, 0)?;
        Ok(answerer)
    }

    /// It takes one system call.
    pub fn is_asked(&self) -> bool {
        turn(&self.file) == Some(ASKED)
    }

    /// Fills in the answer's `rank` and `is_ending`.
    pub fn answer(&self, answer: Answer) -> io::Result<()> {
        let text = Answer { rank: self.rank.clone(), is_ending: (self.is_ending)(), ..answer }.encode();
        let len = TEXT + text.len() as u64;
        // Trying would end the process with SIGXFSZ.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < len {
            return Err(io::Error::other("`ulimit -f` is too low"));
        }
        self.file.set_len(len)?;
        self.file.write_all_at(text.as_bytes(), TEXT)?;
        self.file.write_all_at(&[ANSWERED], TURN)
    }
}

/// The command's end. Several may ask at once, and they then share an answer.
pub struct Asker(File);

impl Asker {
    /// `path` is a descriptor in `/proc` whose link is [`LINK`].
    pub fn ask(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        turn(&file).ok_or_else(|| io::Error::other("it runs another release of rustmx; use that release's command"))?;
        file.write_all_at(&[ASKED], TURN)?;
        Ok(Self(file))
    }

    pub fn is_answered(&self) -> bool {
        turn(&self.0) == Some(ANSWERED)
    }

    /// Until [`is_answered`](Self::is_answered), only its `rank` is still true. `None` while it is being rewritten.
    pub fn latest(&self) -> Option<Answer> {
        let mut text = vec![0; self.0.metadata().ok()?.len().min(LONGEST).checked_sub(TEXT)? as usize];
        self.0.read_exact_at(&mut text, TEXT).ok()?;
        Answer::decode(&String::from_utf8_lossy(&text))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::PermissionsExt;
    use std::path::PathBuf;

    use super::*;

    #[test]
    fn each_question_gets_a_fresh_answer() {
        let rank = Rank { name: 7, title: "rank 7 on here".into() };
        let answerer = Answerer::new(rank.clone(), || false).unwrap();
        let path = PathBuf::from(format!("/proc/self/fd/{}", answerer.file.as_raw_fd()));
        assert_eq!(path.read_link().unwrap(), Path::new(LINK));
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        for report in ["a long report", "short"] {
            assert!(!answerer.is_asked());
            let asker = Asker::ask(&path).unwrap();
            assert!(answerer.is_asked() && !asker.is_answered() && asker.latest().unwrap().rank == rank);
            answerer.answer(Answer { report: report.into(), ..Answer::default() }).unwrap();
            assert!(asker.is_answered() && asker.latest().unwrap().report == report);
        }
        answerer.file.write_all_at(b"another file?", 0).unwrap();
        assert!(!answerer.is_asked() && Asker::ask(&path).is_err());
    }
}
