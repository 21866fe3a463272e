//! Starts two workers, gives them orders, and names whichever fails, ends or hangs.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::protocol::{self, ORDER_MARK, Order, REPLY_MARK, Reply};
use crate::settings::Choices;
use crate::{VERSION, output};

/// For a worker, and the command that carries it, to end by themselves.
const GRACE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Start the second process through this command, such as 'ssh HOST'
    #[arg(long, value_name = "COMMAND", value_parser = Via::parse)]
    via: Option<Via>,
    /// Where rustmx is on the far side [default: where it is here, or else on PATH]
    #[arg(long, value_name = "PATH", requires = "via")]
    remote_path: Option<PathBuf>,
    /// Call it a hang when one step takes this long
    // The default outlasts the transports' own patience, since they can say more of the cause.
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub timeout: Duration,
    /// Keep the messages in GPU memory
    #[arg(long)]
    pub gpu: bool,
}

impl Options {
    pub fn is_local(&self) -> bool {
        self.via.is_none()
    }
}

#[derive(Clone)]
struct Via {
    text: String,
    words: Vec<String>,
}

impl Via {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let words = shlex::split(text).filter(|words| !words.is_empty());
        Ok(Self {
            text: text.trim().into(),
            words: words.ok_or("give a command with closed quotes, such as 'ssh HOST'")?,
        })
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.001 to 86400")
}

enum Heard {
    Reply(String),
    /// With the last line that was no reply, which may say why.
    End(Option<String>),
}

struct Worker {
    child: Child,
    title: String,
    /// What to try if it never says hello.
    remedy: &'static str,
}

impl Worker {
    fn start(rank: usize, options: &Options, listener: Sender<(usize, Heard)>) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let via = options.via.as_ref().filter(|_| rank == 1);
        let mut command = Command::new(via.map_or(program.as_os_str(), |via| via.words[0].as_ref()));
        let (title, remedy) = match via {
            None => {
                command.arg("worker");
                (format!("rank {rank}"), "")
            }
            Some(via) => {
                command.args(&via.words[1..]).arg("sh");
                let remedy = "; the command must run `sh` with its standard input and output, where rustmx is installed \
                              at the same path, on PATH or at --remote-path";
                (format!("rank {rank} (via `{}`)", via.text), remedy)
            }
        };
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let child = child.with_context(|| format!("cannot start {title}"))?;
        let mut worker = Self { child, title, remedy };
        if via.is_some() {
            // ssh passes its arguments through a shell and srun does not, so a path is safe only in a script.
            let path =
                shlex::bytes::try_quote(options.remote_path.as_ref().unwrap_or(&program).as_os_str().as_bytes())?;
            let fallback = if options.remote_path.is_some() { "" } else { r#"[ -x "$p" ] || p=rustmx; "# };
            let script = [b"p=", &*path, b"; ", fallback.as_bytes(), b"exec \"$p\" worker\n"].concat();
            // If it has ended, its output will show that.
            let _ = worker.input().write_all(&script);
        }
        let stream = worker.child.stdout.take().expect("piped");
        std::thread::spawn(move || {
            let mut last_words = None;
            for line in protocol::lines(stream).filter(|line| !line.is_empty()) {
                match line.split_once(REPLY_MARK) {
                    Some((_, reply)) => {
                        last_words = None;
                        let _ = listener.send((rank, Heard::Reply(reply.into())));
                    }
                    None => last_words = Some(line),
                }
            }
            let _ = listener.send((rank, Heard::End(last_words)));
        });
        Ok(worker)
    }

    fn input(&mut self) -> impl Write {
        self.child.stdin.as_mut().expect("open until it is stopped")
    }

    /// Says how it ended.
    fn stop(&mut self) -> String {
        self.child.stdin = None;
        let start = Instant::now();
        while start.elapsed() < GRACE {
            match self.child.try_wait() {
                Ok(Some(status)) => return status.to_string(),
                _ => std::thread::sleep(GRACE / 200),
            }
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
        "it closed its output".into()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

/// After any error, the workers may be stuck, and the pair must be dropped.
pub struct Pair {
    workers: [Worker; 2],
    heard: Receiver<(usize, Heard)>,
    timeout: Duration,
    gpu: bool,
    greeted: bool,
    pub warnings: BTreeSet<String>,
}

impl Pair {
    pub fn start(options: &Options) -> Result<Self> {
        let (listener, heard) = mpsc::channel();
        let workers = [Worker::start(0, options, listener.clone())?, Worker::start(1, options, listener)?];
        let mut pair = Self {
            workers,
            heard,
            timeout: options.timeout,
            gpu: options.gpu,
            greeted: false,
            warnings: BTreeSet::new(),
        };
        let versions = pair.listen(|reply| if let Reply::Hello(version) = reply { Some(version) } else { None })?;
        for (version, Worker { title, .. }) in versions.iter().zip(&pair.workers) {
            ensure!(
                version == VERSION,
                "{title} is rustmx {version}, and this is {VERSION}; install one release on both"
            );
        }
        pair.greeted = true;
        Ok(pair)
    }

    /// Gives each rank its order, and returns what `pick` finds in their replies.
    pub fn ask<T>(&mut self, orders: [Order; 2], pick: impl Fn(Reply) -> Option<T>) -> Result<[T; 2]> {
        for (worker, order) in self.workers.iter_mut().zip(&orders) {
            // If it has ended, its output will show that.
            let _ = protocol::write(worker.input(), ORDER_MARK, order);
        }
        self.listen(pick)
    }

    /// Has both carry out one order.
    pub fn tell(&mut self, order: Order) -> Result<()> {
        self.ask([order.clone(), order], |reply| matches!(reply, Reply::Done).then_some(())).map(drop)
    }

    /// Opens both ends and gives each the address of its rank in `peers`. Returns the transport, or why there is none.
    pub fn connect(&mut self, [first, second]: [Choices; 2], peers: [usize; 2]) -> Result<Result<String, String>> {
        let orders = [(first, 0), (second, 1)].map(|(choices, rank)| Order::Open { choices, rank, gpu: self.gpu });
        let addresses = self.ask(orders, |reply| if let Reply::Address(bytes) = reply { Some(bytes) } else { None });
        let addresses = addresses.context("opening")?;
        let orders = peers.map(|peer| Order::Connect(addresses[peer].clone()));
        let lanes = self.ask(orders, |reply| if let Reply::Connected(lane) = reply { Some(lane) } else { None });
        let [there, back] = lanes.context("connecting")?;
        Ok(there.and_then(|transport| back.map(|_| transport)))
    }

    fn listen<T>(&mut self, pick: impl Fn(Reply) -> Option<T>) -> Result<[T; 2]> {
        let deadline = Instant::now() + self.timeout;
        let mut answers = [None, None];
        while answers.iter().any(Option::is_none) {
            let Ok((rank, heard)) = self.heard.recv_timeout(deadline.saturating_duration_since(Instant::now())) else {
                return Err(self.hang(answers.each_ref().map(Option::is_none)));
            };
            let worker = &mut self.workers[rank];
            let title = worker.title.clone();
            let garbled = || format!("{title} gave a reply that makes no sense here; install one build on both nodes");
            match heard {
                Heard::End(words) => {
                    let words = words.map(|words| format!(", after saying {words:.200?}")).unwrap_or_default();
                    bail!("{title} ended ({}){words}{}", worker.stop(), if self.greeted { "" } else { worker.remedy });
                }
                Heard::Reply(text) => match serde_json::from_str(&text).with_context(garbled)? {
                    Reply::Failed(why) => bail!("{title}: {why}"),
                    Reply::Warning(text) => drop(self.warnings.insert(text)),
                    Reply::Remark(text) => output::say(format_args!("rank {rank}: {text}")),
                    reply => answers[rank] = Some(pick(reply).with_context(garbled)?),
                },
            }
        }
        Ok(answers.map(|answer| answer.expect("both have answered")))
    }

    fn hang(&self, silent: [bool; 2]) -> anyhow::Error {
        let silent: Vec<_> = self.workers.iter().zip(silent).filter(|(_, silent)| *silent).map(|both| both.0).collect();
        let titles: Vec<_> = silent.iter().map(|worker| worker.title.as_str()).collect();
        let remedy = silent.last().filter(|_| !self.greeted).map_or("", |worker| worker.remedy);
        let seconds = self.timeout.as_secs_f64();
        anyhow!("a hang: no answer from {} in {seconds} s (--timeout sets the wait){remedy}", titles.join(" or "))
    }
}
