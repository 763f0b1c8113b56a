//! Kills, full disks and bad checkpoints: no file is damaged, and training goes on to the same model.
//!
//! `RETINULA_KILLS` sets the least number of kills. With `RETINULA_FILL_DISK`, the temporary folder's
//! disk is filled for real, so it must be a small one.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use libc::{SIG_DFL, SIG_IGN, SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGXFSZ, c_int, sighandler_t};
use rand::RngExt;
use retinula::model::Model;

use crate::support::{Folder, SMALL, Stream, assert_mentions, stream};

const TRAIN: &str = "train train.npy --recipe recipe.toml --threads 1 -o model";
const RBM: &str = "[[layer]]\nkind = 'rbm'\nhidden = 100\n";
const CFA: &str = "[[layer]]\nkind = 'cfa'\nfilters = 6\nsize = 5\nwarm_up = 1\nimages = 64\n";
/// Longer than training waits between checkpoints.
const PAUSE: Duration = Duration::from_millis(1050);

fn write_recipe(folder: &Folder, layers: &str, epochs: usize) {
    folder.write("recipe.toml", format!("{layers}\nepochs = {epochs}"));
}

/// The name and bytes of each file, hidden or not.
fn files(folder: &Folder) -> BTreeMap<String, Vec<u8>> {
    let names = fs::read_dir(folder.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap());
    names.map(|name| (name.clone(), folder.read(&name))).collect()
}

/// Sets how a command takes a signal, and the length that its files may reach.
fn restrict(command: &mut Command, (signal, action): (c_int, sighandler_t), file_bytes: u64) {
    let limit = |bytes| libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the closure only makes system calls, which are allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, action);
            libc::setrlimit(libc::RLIMIT_CORE, &limit(0));
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit(file_bytes));
            Ok(())
        });
    }
}

/// A command that is running, or has ended and is not yet waited for.
struct Victim(Child);

impl Victim {
    fn start(folder: &Folder, arguments: &str) -> Self {
        let mut command = folder.command(arguments);
        // A shell has its background jobs ignore Ctrl-C.
        restrict(&mut command, (SIGINT, SIG_DFL), libc::RLIM_INFINITY);
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }

    fn signal(&self, signal: c_int) {
        // SAFETY: it takes no pointers. The id is the child's until that is waited for.
        unsafe { libc::kill(self.0.id() as i32, signal) };
    }

    /// Whether it is in one of these states. Without `WNOHANG`, that is waited for.
    fn is(&self, states: c_int) -> bool {
        // SAFETY: zeros are a valid `siginfo_t`, and the call writes only to that.
        unsafe {
            let mut found = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.0.id(), &mut found, states | libc::WNOWAIT);
            found.si_pid() != 0
        }
    }

    fn stop(&self) {
        self.signal(SIGSTOP);
        assert!(self.is(libc::WSTOPPED | libc::WEXITED));
    }

    /// Whether it has a file open for writing, with some bytes in it.
    fn is_writing(&self) -> bool {
        let open =
            fs::read_dir(format!("/proc/{}/fd", self.0.id())).into_iter().flatten().flatten();
        open.skip(3).any(|link| {
            link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
                && fs::metadata(link.path()).is_ok_and(|file| file.is_file() && file.len() > 0)
        })
    }

    /// The processor time that it has had, which no other load on the machine changes.
    fn work(&self) -> Duration {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to its last argument.
        unsafe {
            assert_eq!(libc::clock_getcpuclockid(self.0.id() as i32, &mut clock), 0);
            assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        }
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    /// Waits until the condition holds, or it has ended.
    fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() && !self.is(libc::WEXITED | libc::WNOHANG) {
            sleep(Duration::from_micros(500));
        }
    }

    /// Lets it end, and gives all its work.
    fn finish(mut self) -> Duration {
        assert!(self.is(libc::WEXITED));
        let work = self.work();
        assert!(self.0.wait().unwrap().success());
        work
    }

    /// Kills it at random within this much work, or in one of its next writes, and tells whether it
    /// was writing. A pause before that makes a checkpoint due at no cost in computing.
    fn kill(mut self, signal: c_int, work: Duration, stream: &mut Stream) -> (ExitStatus, bool) {
        let [first, second] = [0.7, 0.3].map(|share| work.mul_f64(share * stream.random::<f64>()));
        self.wait_until(|| self.work() >= first);
        self.stop();
        sleep(PAUSE);
        self.signal(SIGCONT);
        let writes = |wanted| self.wait_until(|| self.is_writing() == wanted);
        match stream.random_range(0..4) {
            0 | 1 => self.wait_until(|| self.work() >= first + second),
            2 => writes(true),
            _ => [true, false, true].into_iter().for_each(writes),
        }
        // Held still, it dies in the state in which it is seen.
        self.stop();
        let was_writing = self.is_writing();
        self.signal(signal);
        self.signal(SIGCONT);
        (self.0.wait().unwrap(), was_writing)
    }
}

#[derive(Default)]
struct Tally {
    kills: usize,
    interrupts: usize,
    in_writes: usize,
    after_checkpoints: usize,
    /// Whole files that had been given a temporary name, and not yet their own.
    strays: usize,
    finished: usize,
}

/// Trains over an earlier model again and again, with up to three kills on the way to each end.
fn kill_training(layers: &str, epochs: usize, kills: usize, stream: &mut Stream) -> Tally {
    let (folder, mut tally) = (Folder::with_figures(), Tally::default());
    let [(old, _), (whole, work)] = [2, epochs].map(|epochs| {
        write_recipe(&folder, layers, epochs);
        let work = Victim::start(&folder, &format!("{TRAIN} -q")).finish();
        (folder.read("model"), work)
    });
    let (known, checkpoint) = (files(&folder), folder.path("model.checkpoint"));
    let is_enough = |tally: &Tally| tally.kills >= kills && tally.after_checkpoints > 0;
    while !is_enough(&tally) {
        assert!(tally.finished < 30 * kills, "the kills keep missing");
        folder.write("model", &old);
        for option in ["", " --resume", " --resume"] {
            let signal = if stream.random() { SIGKILL } else { SIGINT };
            let victim = Victim::start(&folder, &format!("{TRAIN} -q{option}"));
            let (status, was_writing) = victim.kill(signal, work, stream);
            if status.success() {
                assert!(folder.read("model") == whole, "{layers}");
                break;
            }
            assert_eq!(status.signal(), Some(signal), "{layers}");
            assert!([&old, &whole].contains(&&folder.read("model")), "{layers}");
            for name in files(&folder).into_keys().filter(|name| !known.contains_key(name)) {
                Model::load_checkpoint(&folder.path(&name)).unwrap();
                if folder.path(&name) != checkpoint {
                    fs::remove_file(folder.path(&name)).unwrap();
                    tally.strays += 1;
                }
            }
            tally.kills += 1;
            tally.interrupts += usize::from(signal == SIGINT);
            tally.in_writes += usize::from(was_writing);
            tally.after_checkpoints += usize::from(checkpoint.exists());
            if is_enough(&tally) {
                break;
            }
        }
        folder.run(&format!("{TRAIN} --resume"));
        assert!(files(&folder) == known, "{layers}");
        tally.finished += 1;
    }
    tally
}

#[test]
fn kills_damage_no_file_and_resuming_gives_the_model_of_an_unbroken_run() {
    let jobs = [
        ("rbm", RBM.to_owned(), 24),
        ("Gaussian rbm", format!("{RBM}visible = 'gaussian'\nlearn_sigma = true"), 16),
        ("patch-rbm", SMALL.replace("epochs = 3", ""), 14),
        ("cfa, online VB", CFA.to_owned(), 20),
        ("cfa, VB", format!("{CFA}inference = 'vb'"), 40),
        ("cfa, Gibbs", format!("{CFA}inference = 'gibbs'\nburn_in = 1"), 40),
        ("patch-rbm and rbm", format!("{SMALL}{RBM}"), 8),
        ("Two cfa, joint", format!("{CFA}epochs = 4\n{}joint = true", CFA.replace('5', "3")), 6),
    ];
    let kills = std::env::var("RETINULA_KILLS").map_or(1, |text| text.parse::<usize>().unwrap());
    let kills = kills.div_ceil(jobs.len());
    std::thread::scope(|scope| {
        for (seed, (name, layers, epochs)) in (0..).zip(jobs) {
            scope.spawn(move || {
                let Tally { kills, interrupts, in_writes, after_checkpoints, strays, finished } =
                    kill_training(&layers, epochs, kills, &mut stream(seed));
                let counts = [kills, interrupts, in_writes, after_checkpoints, strays, finished];
                println!("| {name} | {} |", counts.map(|count| count.to_string()).join(" | "));
            });
        }
    });
}

/// The bytes that can still be written when the disk is full. Each output is longer.
const ROOM: u64 = 8192;

/// Runs a command that must run out of room, and gives the cause that it should name.
fn without_room(folder: &Folder, arguments: &str) -> (Output, &'static str) {
    let mut command = folder.command(arguments);
    if std::env::var_os("RETINULA_FILL_DISK").is_none() {
        restrict(&mut command, (SIGXFSZ, SIG_IGN), ROOM);
        return (command.output().unwrap(), "File too large");
    }
    let mut ballast: File = tempfile::tempfile().unwrap();
    let filled = io::copy(&mut io::Read::take(io::repeat(1), 1 << 28), &mut ballast);
    assert_eq!(filled.expect_err("the disk is not small").kind(), io::ErrorKind::StorageFull);
    ballast.set_len(ballast.metadata().unwrap().len() - ROOM).unwrap();
    (command.output().unwrap(), "No space left")
}

#[test]
fn a_full_disk_or_a_death_in_a_write_leaves_every_file_as_it_was() {
    let folder = Folder::with_figures();
    let assert_harmless = |arguments: &str, output: &str| {
        let before = files(&folder);
        assert!(before.contains_key(output));
        let (Output { status, stderr, .. }, cause) = without_room(&folder, arguments);
        assert_mentions(&String::from_utf8_lossy(&stderr), &[&format!("{output}: {cause}")]);
        assert!(status.code() == Some(1) && files(&folder) == before, "{arguments}");

        let mut command = folder.command(arguments);
        restrict(&mut command, (SIGXFSZ, SIG_DFL), ROOM);
        assert_eq!(command.output().unwrap().status.signal(), Some(SIGXFSZ));
        assert!(files(&folder) == before, "{arguments}");
    };
    write_recipe(&folder, RBM, 1);
    for (arguments, output) in [
        (TRAIN, "model"),
        ("fit model test.npy --labels test.txt --penalty 0.01 -o model", "model"),
        ("export model -o model.rtn", "model.rtn"),
        ("features model test.npy -o features.npy", "features.npy"),
    ] {
        folder.run(arguments);
        assert_harmless(arguments, output);
    }
    write_recipe(&folder, RBM, 1_000_000);
    folder.kill_at_checkpoint(&format!("{TRAIN} -q"));
    assert_harmless(&format!("{TRAIN} --resume"), "model.checkpoint");
}

#[test]
fn a_replaced_file_keeps_its_permissions_and_its_links() {
    let folder = Folder::new();
    let mode = |name| fs::metadata(folder.path(name)).unwrap().mode();
    fs::set_permissions(folder.write("private", "old"), Permissions::from_mode(0o640)).unwrap();
    symlink("private", folder.path("link")).unwrap();
    folder.write("usual", "");
    for name in ["link", "new"] {
        retinula::files::write(&folder.path(name), b"new").unwrap();
    }
    assert!(folder.read("private") == b"new" && folder.path("link").is_symlink());
    assert_eq!([mode("private") & 0o777, mode("new")], [0o640, mode("usual")]);
}

#[test]
fn a_checkpoint_that_is_damaged_or_of_another_job_is_refused_and_one_that_is_left_over_is_harmless()
{
    let (folder, resume) = (Folder::with_figures(), format!("{TRAIN} --resume"));
    write_recipe(&folder, RBM, 1_000_000);
    folder.kill_at_checkpoint(&format!("{TRAIN} -q"));
    let saved = folder.read("model.checkpoint");
    let done = Model::load_checkpoint(&folder.path("model.checkpoint")).unwrap();
    write_recipe(&folder, RBM, done.layers[0].errors.len() + 1);
    folder.run(&resume);
    let finished = files(&folder);

    let mut flipped = saved.clone();
    flipped[saved.len() - 4] ^= 1;
    for damaged in [&flipped[..], &saved[..saved.len() / 2], &[]] {
        folder.write("model.checkpoint", damaged);
        folder.fails(&resume, &["model.checkpoint: ", "damaged"]);
    }
    folder.write("model.checkpoint", &saved);
    folder.fails(&format!("{resume} --seed 1"), &["model.checkpoint", "seed 0, not 1"]);
    folder.fails(&TRAIN.replace("train.npy", "mistyped.npy"), &["mistyped.npy"]);
    assert!(folder.read("model.checkpoint") == saved && folder.read("model") == finished["model"]);

    // This is what a kill leaves between the model's write and the checkpoint's removal.
    folder.run(&resume);
    assert!(files(&folder) == finished);

    // Without --resume it is used if it suits, and else passed over.
    for (option, is_used) in [("", true), (" --seed 1", false)] {
        folder.write("model.checkpoint", &saved);
        let output = folder.command(&format!("{TRAIN}{option}")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("starts anew"), !is_used);
        assert!(output.status.success() && (files(&folder) == finished) == is_used);
    }
}
