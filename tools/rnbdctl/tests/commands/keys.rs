// SPDX-License-Identifier: GPL-2.0

//! A client's keys, what it discovers, and the maps that it saves.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{symlink, PermissionsExt},
};

use serde_json::json;

use crate::{map_line, tree::Tree, MAP_DEVICE, SHIPPED};

pub const KEY: &str =
    "rtrs-key-1:hv1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";
/// As Python's `hmac` computes it.
pub const FINGERPRINT: &str = "5e43422658fde979";

const CLIENT: &str = "class/rnbd-client/ctl";
const MAP: &str = "map 192.0.2.2 vm2 -s two -c rnbd.toml";

const SAVED: &str = r#"[[session]]
name = "two"
paths = ["ip:192.0.2.2"]
key = "keys/two.key"

[[session.disk]]
device = "vm2"
mode = "rw"
until_unmap = true
"#;

impl Tree {
    pub fn put_key(&self, file: &str, content: &str) {
        self.put(file, content);
        fs::set_permissions(self.0.join(file), Permissions::from_mode(0o600)).unwrap();
    }

    /// A client of this release that has hv1.key, and whose file is `config`.
    fn keyed(config: &str) -> Self {
        let tree = Self::new();
        tree.put(
            &format!("{CLIENT}/features"),
            "takeover io_timeout key shared",
        );
        tree.put(&format!("{CLIENT}/discover"), "");
        tree.set_server("rules", "");
        tree.put_key("hv1.key", KEY);
        tree.put("rnbd.toml", config);
        tree
    }

    /// Makes a map of `device` in the session "two" succeed. Its disk has the node /dev/null, and
    /// is found only by its link.
    fn expect_map(&self, device: &str) {
        if !self.0.join("block/null").exists() {
            fs::rename(self.0.join("block/rnbd0"), self.0.join("block/null")).unwrap();
            fs::create_dir(self.0.join("class/rtrs-client/two")).unwrap();
            self.put("class/rtrs-client/two/tos", "");
        }
        self.put("block/null/rnbd/session", "two");
        self.put("block/null/rnbd/mapping_path", device);
        let link = self.0.join(format!("{CLIENT}/devices/{device}@two"));
        symlink(self.0.join("block/null"), link).unwrap();
    }
}

#[test]
fn a_key_file_means_the_same_however_it_was_saved() {
    let tree = Tree::keyed("");
    for text in [
        format!("\u{feff}{KEY}\r\n"),
        format!("# for storage1\n\n \t{KEY}\u{a0} # new\n\n"),
        format!("{}\n{KEY}", KEY.to_uppercase()),
    ] {
        tree.put_key("hv1.key", &text);
        let line = map_line(&tree, &format!("{MAP} -k hv1.key"));
        assert!(line.contains(&format!(" key={KEY} ")), "{text:?}: {line}");
    }
    fs::set_permissions(tree.0.join("hv1.key"), Permissions::from_mode(0o644)).unwrap();
    tree.fails(&format!("{MAP} -k hv1.key"), 1, "other users can read");
}

#[test]
fn a_bad_key_names_its_cause_and_never_itself() {
    let tree = Tree::keyed("");
    let other = KEY.replace("1f", "ff");
    for (text, words) in [
        (String::new(), "holds no key"),
        (
            format!("{}\n{}", &KEY[..60], &KEY[60..]),
            "line 1: the key's secret",
        ),
        (format!("\n{}", &KEY[15..]), "line 2: a key has the form"),
        (KEY.replace("-1:", "-2:"), "version"),
        (KEY.chars().flat_map(|c| [c, '\0']).collect(), "not UTF-8"),
        (format!("{KEY}\n{other}"), "two keys"),
        (
            format!("{KEY}\n{}", other.replace("hv1", "b")),
            "both hv1 and b",
        ),
        (format!("{KEY}\n").repeat(1000), "too long"),
    ] {
        tree.put_key("bad.key", &text);
        let (out, error) = tree.run(&format!("--json {MAP} -k bad.key"), 2);
        assert!(
            out.contains(words) && !(out + &error).contains("0102"),
            "{error}"
        );
    }
    let (_, error) = tree.run(&format!("{MAP} -k {KEY}"), 2);
    assert!(
        error.contains("command line") && !error.contains("0102"),
        "{error}"
    );
    // Such a client would log the option that it does not know.
    tree.put(&format!("{CLIENT}/features"), "takeover");
    tree.fails(&format!("{MAP} -k hv1.key"), 1, "takes no key");
    assert_eq!(tree.get(MAP_DEVICE), "");
}

#[test]
fn a_key_reaches_the_child_that_tries_a_path() {
    let session = "[[session]]\nname = 'two'\npaths = ['192.0.2.2', '192.0.2.3']\n";
    let tree = Tree::keyed(&format!(
        "{session}key = 'hv1.key'\ndisk = [{{ device = 'a' }}]"
    ));
    // A child that had it among its arguments would refuse to run.
    let lines = map_line(&tree, "apply -c rnbd.toml");
    let tries: Vec<_> = lines.lines().map(|line| line.contains(KEY)).collect();
    assert_eq!(tries, [true; 3], "{lines}");
}

#[test]
fn a_map_with_a_key_is_saved_until_its_unmap() {
    let tree = Tree::keyed(SHIPPED);
    tree.run(&format!("{MAP} -k hv1.key"), 1);
    tree.expect_map("vm2");
    tree.ok(MAP);
    tree.ok(&format!("{MAP} -k hv1.key --temporary"));
    assert_eq!(tree.get("rnbd.toml"), SHIPPED.trim());
    assert!(!tree.0.join("keys").exists());

    // The mode in which a migration ends.
    for _ in 0..2 {
        tree.ok(&format!("{MAP} -k hv1.key --mode migration"));
        assert_eq!(tree.get("rnbd.toml"), format!("{SHIPPED}\n{SAVED}").trim());
    }
    assert_eq!(tree.get("keys/two.key"), KEY);
    assert_eq!(tree.mode_of("keys/two.key"), 0o600);

    tree.fails("unmap vm2 --temporary -c rnbd.toml", 1, "not a mapped disk");
    tree.ok("unmap vm2@two -c rnbd.toml");
    assert_eq!(tree.get("rnbd.toml"), SHIPPED.trim());
    assert!(!tree.0.join("keys/two.key").exists());
}

#[test]
fn a_saved_disk_joins_its_session_in_any_form_and_leaves_the_rest_alone() {
    let head = "name = 'two'\npaths = ['192.0.2.2']\nkey = 'hv1.key'\n";
    for before in [
        format!("[[session]]\n{head}\n[[session.disk]] # own\ndevice = 'a'\n\n[server]"),
        format!("[[session]]\n{head}disk = [{{ device = 'a' }}]"),
        format!(
            "session = [{{ {}disk = [{{ device = 'a' }}] }}]",
            head.replace('\n', ", ")
        ),
    ] {
        let tree = Tree::keyed(&before);
        tree.expect_map("vm2");
        tree.ok(&format!("{MAP} --save --no-path-timeout forever"));
        assert!(tree.get(MAP_DEVICE).contains(KEY));
        assert!(tree
            .get("rnbd.toml")
            .contains("no_path_timeout = \"forever\""));
        tree.ok("unmap vm2 -c rnbd.toml");
        assert_eq!(tree.get("rnbd.toml"), before);

        tree.expect_map("a");
        tree.ok("map 192.0.2.2 a -s two --save -c rnbd.toml");
        fs::rename(tree.0.join("block/null"), tree.0.join("block/rnbd0")).unwrap();
        tree.ok("unmap a -c rnbd.toml");
        assert_eq!(tree.get("rnbd.toml"), before);
    }
}

#[test]
fn nothing_is_mapped_that_could_not_be_saved() {
    let own = SAVED.replace("keys/two.key", "hv1.key");
    for (config, status, words) in [
        ("[sesion]".into(), 2, "line 1"),
        (own.replace("2.2", "2.3"), 1, "another server"),
        (own.replace("key =", "#"), 1, "without a key"),
        (own.replace("hv1.key", "other.key"), 1, "another key"),
    ] {
        let tree = Tree::keyed(&config);
        tree.put_key("other.key", &KEY.replace("1f", "ff"));
        tree.fails(&format!("{MAP} -k hv1.key"), status, words);
        assert_eq!(tree.get(MAP_DEVICE), "");
    }
}

const ONE: &str = "[[session]]\nname = 'one'\npaths = ['192.0.2.2', '198.51.100.2']\n\
    [[session.disk]]\ndevice = 'vg/vm1'\n";

#[test]
fn a_mode_changes_in_the_kernel_and_in_the_file() {
    let tree = Tree::keyed(ONE);
    tree.ok("mode rnbd0 ro --temporary -c rnbd.toml");
    assert_eq!(tree.get("block/rnbd0/rnbd/access_mode"), "rw\nro");
    assert_eq!(tree.get("rnbd.toml"), ONE.trim());
    tree.disk(&["access_mode=rw"]);
    assert_eq!(
        tree.ok("mode rnbd0 SHARED -c rnbd.toml"),
        "/dev/rnbd0: rw -> shared\n"
    );
    assert_eq!(tree.get("rnbd.toml"), format!("{ONE}mode = \"shared\""));

    tree.disk(&["access_mode=migration"]);
    tree.fails("apply -c rnbd.toml", 0, "only `rnbdctl mode` ends");
    tree.disk(&["access_mode=rw"]);
    tree.ok("apply -c rnbd.toml");
    assert_eq!(tree.get("block/rnbd0/rnbd/access_mode"), "rw\nshared");
}

#[test]
fn apply_gives_a_session_the_files_key_and_no_disk_to_one_without() {
    let config = ONE.replace("paths", "key = 'hv1.key'\npaths") + "[[session.disk]]\ndevice = 'b'";
    let (tree, file) = (Tree::keyed(&config), "class/rtrs-client/one/key");
    tree.put(file, "none\n");
    tree.fails("apply -c rnbd.toml", 1, "made without a key");
    assert_eq!(tree.get(MAP_DEVICE), "");
    tree.put(file, "hv1 00\n");
    assert!(!tree.ok("apply -n -c rnbd.toml").contains("0102"));
    tree.run("apply -c rnbd.toml", 1);
    assert_eq!(tree.get(file), format!("hv1 00\n{KEY}"));
    tree.put(file, format!("hv1 {FINGERPRINT} 00\n"));
    assert_eq!(tree.ok("apply -n -c rnbd.toml"), "would map b@one\n");
}

#[test]
fn prune_removes_the_disks_and_paths_that_a_clients_file_lacks() {
    let tree = Tree::keyed(&ONE.replace(", '198.51.100.2'", "").replace("vg/vm1", "b"));
    let (plan, warnings) = tree.run("apply -n -c rnbd.toml", 0);
    assert_eq!(plan, "would map b@one\n");
    assert!(
        warnings.contains("will not unmap /vg/vm1@one"),
        "{warnings}"
    );
    let plan = tree.ok("apply -n --prune -c rnbd.toml");
    let steps = "path ip:198.51.100.1@ip:198.51.100.2 from one\nwould unmap /vg/vm1@one\n";
    assert!(plan.ends_with(steps), "{plan}");
    tree.put("rnbd.toml", ONE.replace("'192.0.2.2', ", ""));
    tree.fails("apply --prune -c rnbd.toml", 1, "none of the file's paths");
    tree.put("rnbd.toml", "[server]");
    assert_eq!(
        tree.run("apply --prune -c rnbd.toml", 0),
        Default::default()
    );
}

#[test]
fn discover_shows_a_servers_answer_as_text() {
    let (tree, answer) = (Tree::keyed(""), format!("{CLIENT}/discovered"));
    let discover = "discover 192.0.2.2 -s two -k hv1.key";
    let lines = "session two\naddress ip:192.0.2.3\ndevice vm1 2048 shared 2\n\
        holder a\\n.hv2 ip:192.0.2.8 shared\ndevice \\x1b[2J\\x20 4 ro 0\n";
    tree.put(&answer, lines);
    let table = r"NAME         SIZE   ACCESS  WRITERS  HOLDER
\x1b[2J\x20  2 KiB  ro      0
vm1          1 MiB  shared  2        session a\x0a of host hv2 at ip:192.0.2.8, in mode shared

addresses: ip:192.0.2.3
";
    assert_eq!(tree.ok(discover), table);
    let line = format!("dest_port=1234 path=ip:192.0.2.2 key={KEY} sessname=two");
    assert_eq!(tree.get(&format!("{CLIENT}/discover")), line);
    let device = &tree.json(discover)["devices"][1];
    assert_eq!(
        (&device["size_bytes"], &device["holder"]["host"]),
        (&json!(1 << 20), &json!("hv2"))
    );
    tree.put(&answer, lines.replace("two", "other"));
    tree.fails(discover, 1, "at the same time");

    tree.put(&answer, "session one\ndevice /vg/vm1 4194304 rw 1\n");
    assert_eq!(tree.ok("resize rnbd0"), "/dev/rnbd0: 1 GiB -> 2 GiB\n");
}

#[test]
fn a_serial_reaches_udev_and_the_histogram_has_a_sum() {
    let (tree, serial) = (Tree::new(), "0123456789abcdef0123456789abcdef");
    tree.disk(&[&format!("serial={serial}"), "latency_sum=1500000 2 0"]);
    let properties = tree.ok("internal udev-id rnbd0");
    assert!(
        properties.starts_with(&format!("ID_SERIAL={serial}\n")),
        "{properties}"
    );
    assert!(tree.ok("list").contains(serial));
    let sum = r#"duration_seconds_sum{device="/vg/vm1",op="read",session="one"} 1.5"#;
    assert!(tree.ok("metrics").contains(sum));
    tree.disk(&["serial="]);
    assert!(!tree.ok("internal udev-id rnbd0").contains("SERIAL"));
}
