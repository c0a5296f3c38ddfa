// SPDX-License-Identifier: GPL-2.0

//! Input as people type it, and errors that name their cause.

use serde_json::Value;

use crate::{map_line, tree::Tree, CONFIG};

/// Makes the session's first path one between link-local addresses on eth0.
fn link_local() -> Tree {
    let tree = Tree::new();
    let path = "class/rtrs-client/one/paths/ip:192.0.2.1@ip:192.0.2.2";
    tree.put(&format!("{path}/src_addr"), "ip:fe80::1\n");
    tree.put(&format!("{path}/dst_addr"), "ip:fe80::2\n");
    let port = "class/infiniband/rxe0/ports/1";
    for (dir, file, content) in [
        (port, "gids/0", "fe80:0000:0000:0000:0000:0000:0000:0009"),
        (port, "gid_attrs/ndevs/0", "eth9"),
        (port, "gids/1", "fe80:0000:0000:0000:0000:0000:0000:0001"),
        (port, "gid_attrs/ndevs/1", "eth0"),
        ("class/net/eth0", "ifindex", "7"),
        ("class/net/eth1", "ifindex", "8"),
    ] {
        let file = tree.0.join(dir).join(file);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, format!("{content}\n")).unwrap();
    }
    tree
}

#[test]
fn a_scope_is_part_of_an_address() {
    let tree = link_local();
    let paths = &tree.json("list")["client"]["sessions"][0]["paths"];
    assert_eq!(paths[0]["interface"], "eth0");
    assert_eq!(paths[1]["interface"], Value::Null);

    assert!(map_line(&tree, "map fe80::2%eth1 b").contains("-fe80__2_eth1 "));
    tree.fails("map fe80::2%eth1 b -s one", 1, "no path to this server");
    for scope in ["eth0", "7", "an-altname"] {
        assert_ne!(
            map_line(&tree, &format!("map fe80::2%{scope} b -s one")),
            ""
        );
    }
    tree.fails("path remove one fe80::2%eth1 --force", 1, "has no path");
    let line = map_line(&tree, "resize rnbd0");
    assert!(line.contains("=ip:fe80::1%eth0@ip:fe80::2%eth0 "), "{line}");
}

#[test]
fn a_disk_grows_only_with_the_servers_word_or_by_force() {
    let tree = Tree::new();
    tree.fails("resize rnbd0 20G", 1, "--force");
    assert_eq!(tree.get("block/rnbd0/rnbd/resize"), "");
    tree.ok("resize rnbd0 512M --shrink");
}

#[test]
fn what_should_be_a_list_is_shown_as_one() {
    let tree = Tree::new();
    let session = "[[session]]\nname = 'a'\npaths = ['192.0.2.2']\n";
    let disk = "[[session.disk]]\ndevice = 'b'\n";
    let single = |text: &str| text.replacen("[[", "[", 1).replacen("]]", "]", 1);
    for (text, form) in [
        (
            single(session) + disk,
            "line 1: there can be several of these, so each begins with [[session]]",
        ),
        (disk.into(), "with [[session]]"),
        (
            session.to_owned() + &single(disk),
            "line 4: there can be several of these, so each begins with [[session.disk]]",
        ),
        (
            "[server.allow]\nclient = '*'\n".into(),
            "with [[server.allow]]",
        ),
        (
            session.replace("['192.0.2.2']", "'192.0.2.2'") + disk,
            "line 3: this must be a list: paths = [\"one\"",
        ),
        (
            format!("{session}disk = {{ device = 'b' }}"),
            "disk = [{ ... }]",
        ),
        (
            "server = { write_through = 'b' }".into(),
            "list: write_through = [",
        ),
    ] {
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
            tree.put("rnbd.toml", text);
            tree.fails("apply -c rnbd.toml", 2, form);
        }
    }
}

#[test]
fn a_pattern_in_a_rule_does_not_pass_in_silence() {
    let tree = Tree::new();
    tree.put("rnbd.toml", CONFIG);
    tree.fails("allow 192.0.2.7 tenant1/* rw -c rnbd.toml", 2, "no pattern");
    tree.fails("revoke 192.0.2.7 vm* -c rnbd.toml", 2, "no pattern");
    assert_eq!(tree.get("rnbd.toml"), CONFIG.trim());

    // The file's other rules still apply.
    for (access, status) in [("rw", 0), ("none", 1)] {
        let rule = format!("[[server.allow]]\nclient = '*'\ndevice = 't/*'\naccess = '{access}'");
        tree.put("rnbd.toml", format!("{CONFIG}{rule}"));
        let (out, error) = tree.run("apply --dry-run -c rnbd.toml", status);
        assert!(out.contains("allow * base ro") && error.contains("no pattern"));
        // The kernel would refuse the whole list for it.
        assert!(!out.contains("t/*"), "{out}");
    }
}

#[test]
fn with_json_an_error_is_json() {
    let tree = Tree::new();
    for (line, status, words) in [
        ("--json unmap nothing", 1, "nothing is not a mapped disk"),
        ("apply --json -c missing.toml", 2, "missing.toml"),
        ("map 192.0.2.2 --json", 2, "<DEVICE>"),
        ("--json lsit", 2, "lsit"),
        ("--json path", 2, "a command is missing"),
    ] {
        let (out, error) = tree.run(line, status);
        let document: Value = serde_json::from_str(&out).unwrap();
        let message = document["error"].as_str().unwrap();
        assert!(message.contains(words) && error.contains(message), "{out}");
    }
    assert_eq!(tree.run("unmap nothing", 1).0, "");
    let steps = tree.json("path remove one 198.51.100.1");
    assert_eq!(steps[0]["outcome"], "done");
}
