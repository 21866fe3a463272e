//! Several processes find each other through a folder, and pass numbers round a ring. No MPI is involved.
//!
//! By itself, it starts four processes on this machine, first on shared memory and then on TCP. To span nodes, run it
//! once for each rank, with an empty folder that all of them can reach and no other user can read:
//!
//!     FOLDER=/shared/job RANK=0 SIZE=2 processes

use std::error::Error;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustmx::{Endpoint, Settings};

const RING: u32 = 1;
const SUM: u32 = 2;
const COUNT: u64 = 100_000;
const PATIENCE: Duration = Duration::from_secs(60);

/// Publishes our address, and adds every rank's.
fn meet(endpoint: &mut Endpoint, folder: &Path) -> Result<(), Box<dyn Error>> {
    // Renamed into place, so that nobody reads half of it.
    let draft = folder.join(format!("draft-{}", endpoint.rank()));
    fs::write(&draft, endpoint.address())?;
    fs::rename(draft, folder.join(endpoint.rank().to_string()))?;

    let start = Instant::now();
    for rank in 0..endpoint.size() {
        let file = folder.join(rank.to_string());
        while !file.exists() {
            if start.elapsed() > PATIENCE {
                return Err(format!("rank {rank} has not started").into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        endpoint.add_peer(&fs::read(file)?)?;
    }
    Ok(())
}

fn run_rank(folder: &Path, rank: u32, size: u32) -> Result<(), Box<dyn Error>> {
    let mut settings = Settings::default();
    // An empty value is the default.
    settings.set("transports", &env::var("TRANSPORTS").unwrap_or_default())?;
    settings.set("interfaces", &env::var("INTERFACES").unwrap_or_default())?;
    let mut endpoint = Endpoint::open(&settings, rank, size)?;
    meet(&mut endpoint, folder)?;

    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let numbers_of = |rank: u32| (0..COUNT).map(move |index| u64::from(rank) * COUNT + index);
    let (ours, mut theirs): (Vec<u64>, _) = (numbers_of(rank).collect(), vec![0; COUNT as usize]);
    endpoint.scope(|scope| {
        scope.receive(Some(left), Some(RING), &mut theirs);
        scope.send(right, RING, &ours);
        Ok(())
    })?;
    assert!(theirs.iter().copied().eq(numbers_of(left)));

    let mut total: u64 = theirs.iter().sum();
    if rank == 0 {
        for _ in 1..size {
            total += endpoint.receive_vec::<u64>(None, Some(SUM))?.0[0];
        }
        assert_eq!(total, (0..u64::from(size) * COUNT).sum());
        println!("{size} ranks added up to {total}, over {}", endpoint.transport(right).unwrap_or("nothing"));
    } else {
        endpoint.send_slice(0, SUM, &[total])?;
    }
    Ok(endpoint.close(PATIENCE)?)
}

fn launch(size: u32, transports: &str) -> Result<(), Box<dyn Error>> {
    // Whoever can read an address can join the job.
    let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
    let start = |rank: u32| {
        Command::new(env::current_exe()?)
            .env("FOLDER", folder.path())
            .envs([("RANK", rank.to_string()), ("SIZE", size.to_string())])
            .envs([("TRANSPORTS", transports), ("INTERFACES", "lo")])
            .spawn()
    };
    let ranks: Vec<Child> = (0..size).map(start).collect::<io::Result<_>>()?;
    let endings = ranks.into_iter().map(|mut rank| rank.wait()).collect::<io::Result<Vec<_>>>()?;
    if endings.iter().all(|ending| ending.success()) { Ok(()) } else { Err("a rank has failed".into()) }
}

fn main() -> Result<(), Box<dyn Error>> {
    match env::var_os("FOLDER") {
        Some(folder) => run_rank(Path::new(&folder), env::var("RANK")?.parse()?, env::var("SIZE")?.parse()?),
        None => launch(4, "self,shm").and_then(|()| launch(4, "self,tcp")),
    }
}
