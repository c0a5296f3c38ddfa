// SPDX-License-Identifier: GPL-2.0

//! A server's exports, hosts and port, in the file and in the kernel.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
};

use serde_json::json;

use crate::{
    keys::{FINGERPRINT, KEY},
    tree::Tree,
};

const WHOLE: &str = r#"[server]
port = 4000
addresses = ["192.0.2.2", "gid:fe80::2"]

[[server.export]]
name = "vm1"
path = "/dev/vg 0/vm1"

[[server.host]]
name = "HV1"
key = "hv1.key"

[[server.allow]]
client = "host:hv1"
device = "vm1"
access = "shared"
"#;

impl Tree {
    /// A server that has just been loaded, and whose file is `WHOLE`.
    fn starting() -> Self {
        let tree = Self::serving(&[]);
        fs::remove_dir_all(tree.0.join("class/rnbd-server/ctl/devices")).unwrap();
        tree.set_server("access_control", "pending");
        tree.put("rnbd.toml", WHOLE);
        tree.put_key("hv1.key", KEY);
        tree
    }

    /// The same once the file is in place, with hv1 writing vm1.
    fn running() -> Self {
        let tree = Self::starting();
        for (file, content) in [
            ("access_control", "on"),
            ("port", "4000"),
            ("addresses", "ip:192.0.2.2\ngid:fe80::2"),
            ("exports", r"vm1 /dev/vg\x200/vm1"),
            ("hosts", &format!("hv1 {FINGERPRINT} 1")),
            ("rules", "host:hv1 vm1 shared"),
        ] {
            tree.set_server(file, content);
        }
        tree.connect_as("s.hv1", "vm1", "shared", &["192.0.2.1"]);
        tree
    }

    pub fn mode_of(&self, file: &str) -> u32 {
        let metadata = fs::metadata(self.0.join(file)).unwrap();
        metadata.permissions().mode() & 0o777
    }
}

#[test]
fn apply_loads_a_whole_server_and_the_rules_last() {
    let tree = Tree::starting();
    let steps = [
        r"export /dev/vg\x200/vm1 as vm1",
        "load the keys of host hv1",
        "tell clients the addresses ip:192.0.2.2 gid:fe80::2",
        "listen on port 4000",
        "allow host:hv1 vm1 shared",
        "switch access control on",
    ];
    let plan: String = steps.iter().map(|step| format!("would {step}\n")).collect();
    assert_eq!(tree.ok("apply -n -c rnbd.toml"), plan);
    assert_eq!(tree.server("set_host") + &tree.server("export"), "");
    assert_eq!(tree.ok("apply -c rnbd.toml"), steps.join("\n") + "\n");
    assert_eq!(tree.server("export"), "vm1 /dev/vg 0/vm1");
    assert_eq!(tree.server("set_host"), KEY);
    assert_eq!(tree.server("port"), "1234\n4000");
    assert_eq!(tree.loaded(), ["host:hv1 vm1 shared"]);
    assert_eq!(
        Tree::running().run("apply -c rnbd.toml", 0),
        Default::default()
    );
}

#[test]
fn a_starting_server_refuses_nobody_while_a_key_is_missing() {
    for command in ["apply", "allow 192.0.2.7 vm1 ro", "revoke host:hv1 vm1"] {
        let tree = Tree::starting();
        tree.put_key("hv1.key", &KEY.replace("hv1", "hv2"));
        let words = "hv1.key has the key of hv2, not that of hv1";
        tree.fails(&format!("{command} -c rnbd.toml"), 1, words);
        assert_eq!(tree.server("load_rules") + &tree.server("set_host"), "");
        assert_eq!(tree.server("export"), "vm1 /dev/vg 0/vm1");
    }
}

#[test]
fn without_a_list_the_addresses_are_those_of_the_adapters() {
    let tree = Tree::serving(&[]);
    let gids = "class/infiniband/rxe0/ports/1/gids";
    fs::create_dir(tree.0.join(gids)).unwrap();
    for (index, gid) in ["fe80::1", "::ffff:c000:202", "2001:db8::2", "::"]
        .iter()
        .enumerate()
    {
        tree.put(&format!("{gids}/{index}"), gid);
    }
    assert_eq!(tree.ok("apply -c rnbd.toml"), "");
    assert_eq!(tree.server("addresses"), "ip:192.0.2.2 ip:2001:db8::2");
}

#[test]
fn what_the_file_lacks_is_reported_and_goes_only_by_prune() {
    let tree = Tree::running();
    tree.set_server("exports", "vm1 /dev/vg\\x200/vm1\nold /dev/old");
    tree.set_server("hosts", &format!("hv1 {FINGERPRINT} 1\nhv9 00 0"));
    let (_, warnings) = tree.run("apply -c rnbd.toml", 0);
    let (findings, _) = tree.run("doctor -c rnbd.toml", 1);
    for words in [
        "will not unexport old",
        "will not remove host hv9",
        "--prune",
    ] {
        assert!(warnings.contains(words), "{warnings}");
        assert!(findings.contains(words), "{findings}");
    }
    assert_eq!(tree.server("unexport") + &tree.server("remove_host"), "");
    let steps = tree.ok("apply --prune -c rnbd.toml");
    assert_eq!(steps, "unexport old\nremove host hv9\n");
    assert_eq!(
        tree.server("unexport") + &tree.server("remove_host"),
        "oldhv9"
    );
}

#[test]
fn an_edit_that_would_cut_a_client_off_needs_force() {
    let host = "[[server.host]]\nname = \"HV1\"\nkey = \"hv1.key\"";
    for (old, new, file, harm) in [
        ("4000", "4001", "port", "only to port 4000"),
        ("vg 0", "vg1", "unexport", "s.hv1 could not reopen vm1"),
        (
            "name = \"vm1",
            "name = \"vm2",
            "unexport",
            "could not reopen",
        ),
        ("hv1.key", "other.key", "set_host", "hv1 still has paths"),
        (host, "", "remove_host", "hv1 still has paths"),
        (
            "shared",
            "rw",
            "load_rules",
            "right to share from vm1@s.hv1",
        ),
    ] {
        let tree = Tree::running();
        tree.put_key("other.key", &KEY.replace("00", "ff"));
        tree.put("rnbd.toml", WHOLE.replace(old, new));
        let before = tree.server(file);
        tree.fails("apply --prune -c rnbd.toml", 1, harm);
        assert_eq!(tree.server(file), before);
        tree.ok("apply --prune --force -c rnbd.toml");
        assert_ne!(tree.server(file), before);
    }
}

#[test]
fn a_mistake_in_the_servers_table_names_its_line_and_no_secret() {
    let tree = Tree::starting();
    for (right, wrong, words) in [
        (
            "[server]",
            "version = 2\nnew = 1",
            "line 1: the file has version 2",
        ),
        ("4000", "0", "line 2: 0 is not within"),
        (
            "192.0.2.2",
            "192.0.2.0/24",
            "line 3: '192.0.2.0/24' is not one",
        ),
        ("[[server.export]]", "[server.export]", "[[server.export]]"),
        ("\"vm1\"", "\"vm*\"", "line 6: an export needs a name"),
        ("/dev/vg", "vg", "line 7: an export's path begins with /"),
        ("HV1", "h v", "line 10: a host's name has"),
        ("hv1.key", KEY, "line 11: a key does not belong"),
        ("host:hv1", KEY, "line 14: a key does not belong"),
        ("host:hv1", "hv1", "line 14: 'hv1' is not host:NAME"),
    ] {
        tree.put("rnbd.toml", WHOLE.replacen(right, wrong, 1));
        let (_, error) = tree.run("apply -c rnbd.toml", 2);
        assert!(error.contains(words) && !error.contains("0102"), "{error}");
    }
    tree.put("rnbd.toml", format!("version = 1\n{WHOLE}"));
    tree.ok("apply -c rnbd.toml");
}

#[test]
fn an_export_is_saved_and_loaded_and_keeps_its_name() {
    let tree = Tree::serving(&["* vm1 ro"]);
    let before = tree.get("rnbd.toml");
    tree.fails("export vm1 /absent -c rnbd.toml", 1, "does not exist");
    tree.fails("export vm1 rnbd.toml -c rnbd.toml", 1, "not a block device");
    tree.fails("export vm* /absent -f -c rnbd.toml", 2, "takes no *");
    assert_eq!(tree.get("rnbd.toml"), before);

    tree.ok("export vm1 /absent -f -c rnbd.toml");
    let table = "\n\n[[server.export]]\nname = \"vm1\"\npath = \"/absent\"";
    assert_eq!(tree.get("rnbd.toml"), before.clone() + table);
    assert_eq!(tree.server("export"), "vm1 /absent");
    tree.set_server("exports", "vm1 /absent");
    assert_eq!(tree.ok("export /vm1 /absent -f -c rnbd.toml"), "");
    tree.fails("export vm1 /other -f -c rnbd.toml", 1, "stands for /absent");

    tree.connect("vm1", "ro", &["192.0.2.1"]);
    tree.fails("unexport vm1 -c rnbd.toml", 1, "could not reopen");
    tree.fails("unexport vm1 -f -c rnbd.toml", 0, "the rule '* vm1 ro'");
    assert_eq!(tree.get("rnbd.toml"), before);
    assert_eq!(tree.server("unexport"), "vm1");
    tree.fails("unexport vm2 -c rnbd.toml", 1, "no such export");
    tree.put("rnbd.toml", "");
    tree.fails("export b /absent -f -c rnbd.toml", 1, "give them rules");
}

#[test]
fn a_hosts_key_is_private_and_the_same_when_asked_for_again() {
    let tree = Tree::serving(&[]);
    let output = File::create(tree.0.join("out.key")).unwrap();
    output
        .set_permissions(Permissions::from_mode(0o666))
        .unwrap();
    let mut command = tree.command("host add HV1 -c rnbd.toml");
    assert!(command.stdout(output).status().unwrap().success());
    let key = tree.get("out.key");
    assert!(key.starts_with("rtrs-key-1:hv1:") && key.len() == KEY.len());
    let modes = ["out.key", "hosts/hv1.key", "hosts"].map(|file| tree.mode_of(file));
    assert_eq!(modes, [0o600, 0o600, 0o700]);
    assert_eq!(
        [tree.get("hosts/hv1.key"), tree.server("set_host")],
        [&*key; 2]
    );
    let table = "[server]\n\n[[server.host]]\nname = \"hv1\"\nkey = \"hosts/hv1.key\"";
    assert_eq!(tree.get("rnbd.toml"), table);
    assert_eq!(tree.json("host add hv1 -c rnbd.toml")["key"], key);
    assert!(!tree.ok("host add hv2 -c rnbd.toml").contains(&key[15..]));

    tree.set_server("hosts", "hv3 00 1");
    tree.fails("host add hv3 -c rnbd.toml", 1, "not in the file");
    let list = tree.json("host list -c rnbd.toml");
    assert_eq!(
        list[0],
        json!({"host": "hv3", "fingerprint": "00", "paths": 1})
    );
    assert_eq!(
        (&list[1]["host"], &list[1]["paths"]),
        (&json!("hv1"), &json!(null))
    );
}

#[test]
fn two_keys_are_valid_until_one_is_retired() {
    let tree = Tree::running();
    tree.fails("host retire hv1 -c rnbd.toml", 1, "only one key");
    let new = tree.ok("host rotate hv1 -c rnbd.toml");
    assert_eq!(tree.server("set_host"), format!("{} {KEY}", new.trim()));
    tree.fails("host rotate hv1 -c rnbd.toml", 1, "two keys already");
    tree.fails("host retire hv1 -c rnbd.toml", 1, "still has paths");
    assert_eq!(tree.get("hv1.key"), format!("{new}{KEY}"));
    tree.ok("host retire hv1 --newer -c rnbd.toml");
    assert_eq!(tree.get("hv1.key"), KEY);

    let new = tree.ok("host rotate hv1 -c rnbd.toml");
    tree.set_server("hosts", &format!("hv1 {FINGERPRINT} 0"));
    tree.set_server("set_host", "");
    tree.ok("host retire hv1 -c rnbd.toml");
    assert_eq!(
        [tree.get("hv1.key"), tree.server("set_host")],
        [new.trim(); 2]
    );

    // This tree's kernel still has the old key, as after a failure half way.
    tree.set_server("set_host", "");
    let output = tree.ok("host retire hv1 -c rnbd.toml");
    assert!(output.contains(FINGERPRINT), "{output}");
    assert_eq!(tree.server("set_host"), new.trim());
}

#[test]
fn a_host_goes_with_its_rules() {
    let tree = Tree::running();
    tree.fails("host remove hv1 -c rnbd.toml", 1, "still has vm1");
    assert_eq!(tree.get("rnbd.toml"), WHOLE.trim());
    tree.ok("host remove hv1 --force -c rnbd.toml");
    assert!(!tree.get("rnbd.toml").to_lowercase().contains("hv1"));
    assert_eq!(tree.server("remove_host"), "hv1");
    assert_eq!(tree.server("revoke"), "host:hv1 vm1");
    // The admin has chosen that file's place.
    assert_eq!(tree.get("hv1.key"), KEY);

    tree.ok("host add hv2 -c rnbd.toml");
    tree.ok("host remove hv2 -c rnbd.toml");
    assert!(!tree.0.join("hosts/hv2.key").exists());
    tree.fails("allow host:hv2 vm1 ro -c rnbd.toml", 0, "no such host");
}

#[test]
fn a_revoke_fails_while_a_host_can_write_by_its_address_or_the_reverse() {
    let (by_host, by_address) = ("host:hv1 vm1 rw", "ip:192.0.2.0/24 vm1 rw");
    for (other, client, words) in [
        (
            by_address,
            "host:hv1",
            "from ip:192.0.2.1, whose rule asks for no key",
        ),
        (by_address, "192.0.2.0/24", "as host:hv1"),
        ("* vm1 shared", "host:hv1", "asks for no key"),
        ("ip:192.0.2.1 alias rw", "host:hv1", "by the name alias"),
        ("host:hv1 alias shared", "host:hv1", "by the name alias"),
    ] {
        let tree = Tree::serving(&[by_host, other]);
        let device = tree.0.join("rnbd.toml").display().to_string();
        tree.set_server("exports", &format!("vm1 {device}\nalias {device}"));
        tree.connect_as("s.hv1", "vm1", "rw", &["192.0.2.1"]);
        tree.fails(&format!("revoke {client} vm1 -c rnbd.toml"), 1, words);
    }
    let tree = Tree::serving(&["* vm1 rw"]);
    tree.fails("revoke host:hv1 vm1 -c rnbd.toml", 1, "without its key");

    let tree = Tree::running();
    let steps = tree.ok("revoke host:hv1 vm1 -c rnbd.toml");
    assert!(steps.ends_with("cut off vm1@s.hv1\n"), "{steps}");
}

#[test]
fn list_has_the_exports_with_their_holders() {
    let tree = Tree::running();
    tree.set_server("claims", "00 away - yes shared ip:192.0.2.8 t.hv2 /vm1");
    let text = tree.ok("list");
    let lines = format!(
        "|- export vm1  /dev/vg\\x200/vm1  absent\n\
         |    held by s.hv1  shared  attached\n\
         |    held by t.hv2  shared  away\n\
         |- host hv1  key {FINGERPRINT}  paths 1\n"
    );
    assert!(
        text.contains(&lines) && text.contains("port 4000"),
        "{text}"
    );
    assert_eq!(tree.json("list")["server"]["sessions"][0]["host"], "hv1");
    let metrics = tree.ok("metrics");
    assert!(metrics.contains("rnbd_named_export_present{device=\"vm1\"} 0\n"));
    assert!(metrics.contains("\",host=\"hv1\"} 1\n"), "{metrics}");
}
