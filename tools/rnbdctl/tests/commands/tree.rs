// SPDX-License-Identifier: GPL-2.0

//! A tree of ordinary files that stands for sysfs, and commands that run in it.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::Value;

pub const SERVER: &str = "class/rnbd-server/ctl";

pub struct Tree(pub PathBuf);

impl Tree {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("rnbdctl-{}-{number}", std::process::id());
        let tree = Self(std::env::temp_dir().join(name));
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fake-sysfs");
        assert!(Command::new(script)
            .arg(&tree.0)
            .status()
            .unwrap()
            .success());
        tree
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rnbdctl"));
        command.current_dir(&self.0).env_remove("NOTIFY_SOCKET");
        command.args(["--sysfs", "."]).args(line.split(' '));
        command
    }

    /// Returns the standard output and error of a command that must end with `status`.
    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> (String, String) {
        let output = self.command(line).output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}: {out}{error}");
        (out, error)
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line, 0).0
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, words: &str) {
        let (_, error) = self.run(line, status);
        assert!(error.contains(words), "{line}: {error}");
    }

    pub fn put(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.join(file), content).unwrap();
    }

    /// A file's content, without the empty line that it starts with.
    pub fn get(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file))
            .unwrap()
            .trim()
            .to_owned()
    }

    /// Sets files of rnbd0, each given as `FILE=CONTENT`.
    pub fn disk(&self, files: &[&str]) {
        for (file, content) in files.iter().filter_map(|entry| entry.split_once('=')) {
            self.put(&format!("block/rnbd0/rnbd/{file}"), format!("{content}\n"));
        }
    }

    pub fn set_server(&self, file: &str, content: &str) {
        self.put(&format!("{SERVER}/{file}"), format!("{content}\n"));
    }

    pub fn server(&self, file: &str) -> String {
        self.get(&format!("{SERVER}/{file}"))
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}
