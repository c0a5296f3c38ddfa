// SPDX-License-Identifier: GPL-2.0

//! What `allow` and `revoke` do to the configuration file.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{symlink, PermissionsExt},
    process::Stdio,
};

use crate::{tree::Tree, SHIPPED};

const SESSION: &str = "
[[session]] # ours
name = 'one'
paths = [ '192.0.2.2' ]
disk = [{ device = 'a' }]
";

pub fn table(client: &str, device: &str, access: &str) -> String {
    let fields = format!("client = {client:?}\ndevice = {device:?}\naccess = {access:?}\n");
    format!("\n[[server.allow]]\n{fields}")
}

/// With each kind of line end, `command` must turn `before` into `after`.
#[track_caller]
fn edits(before: &str, command: &str, after: &str) {
    let tree = Tree::new();
    for (bom, newline) in [("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n")] {
        let saved = |text: &str| format!("{bom}{}", text.replace('\n', newline));
        tree.put("rnbd.toml", saved(before));
        tree.ok(&format!("{command} -c rnbd.toml"));
        let text = fs::read_to_string(tree.0.join("rnbd.toml")).unwrap();
        assert_eq!(text, saved(after));
    }
}

#[test]
fn a_new_rule_goes_at_the_end() {
    let (allow, rule) = ("allow 192.0.2.7 b rw", table("192.0.2.7", "b", "rw"));
    edits(SHIPPED, allow, &format!("{SHIPPED}\n[server]\n{rule}"));
    let before = table("*", "a", "ro") + SESSION + "# no newline";
    edits(&before, allow, &format!("{before}\n{rule}"));
    let before = format!("[server] # empty\n{SESSION}");
    edits(&before, allow, &format!("{before}{rule}"));
}

#[test]
fn a_rule_is_changed_in_place_however_it_is_spelled() {
    let before =
        "[[ server . allow ]]\naccess='RO'  # for now\nclient='ip:192.0.2.7'\ndevice='/b'\n";
    edits(before, "allow 192.0.2.7 b ro", before);
    edits(
        before,
        "allow 192.0.2.7 b rw",
        &before.replace("'RO'", "\"rw\""),
    );
}

#[test]
fn the_comments_of_a_rule_outlast_it() {
    let rule = "# above\n[[server.allow]] # beside\n# within\nclient = '192.0.2.7' # host\n\
        device = 'b'\naccess = 'rw'\n";
    let left = "# above\n# beside\n# within\n# host\n";
    let (revoke, other) = ("revoke 192.0.2.7 b", table("*", "a", "ro"));
    edits(
        &format!("{rule}{SESSION}{other}"),
        revoke,
        &format!("{left}{SESSION}{other}"),
    );
    edits(
        &format!("{other}{rule}# end\n"),
        revoke,
        &format!("{other}{left}# end\n"),
    );
    // The table stays, or the file would seem to have lost it.
    edits(
        &format!("{SESSION}{rule}"),
        revoke,
        &format!("{SESSION}{left}[server]\n"),
    );
}

#[test]
fn a_revoke_undoes_an_allow() {
    let before = format!("[server]\n{}{SESSION}", table("*", "a", "ro"));
    let allowed = before.clone() + &table("192.0.2.7", "b", "rw");
    edits(&before, "allow 192.0.2.7 b rw", &allowed);
    edits(&allowed, "revoke 192.0.2.7 b", &before);
}

#[test]
fn rules_in_an_array_stay_in_it() {
    let [a, b, c] =
        ["a", "b", "c"].map(|d| format!(r#"{{ client = "*", device = "{d}", access = "ro" }}"#));
    let before = format!("[server]\nallow = [\n  {a}, # first\n  {b}, # second\n]\n");
    let after = format!("[server]\nallow = [\n  {a}, # first\n  {b}, # second\n  {c},\n]\n");
    edits(&before, "allow * c ro", &after);
    edits(&after, "revoke * c", &before);
    let after = format!("[server]\nallow = [\n  {a}, # first\n # second\n]\n");
    edits(&before, "revoke * b", &after);
    for start in ["server.allow = [", "server = { allow = ["] {
        let end = if start.contains('{') { "] }\n" } else { "]\n" };
        let (one, two) = (format!("{start}{a}{end}"), format!("{start}{a}, {c}{end}"));
        edits(&one, "allow * c ro", &two);
        edits(&two, "revoke * c", &one);
    }
}

#[test]
fn any_name_stays_one_name() {
    let tree = Tree::new();
    tree.set_server("rules", "");
    let name = r#"a"\\'#]]\xff"#;
    tree.ok(&format!("allow gid:fe80::/64 {name} ro -c rnbd.toml"));
    let plan = format!("would allow gid:fe80::/64 {name} ro\n");
    assert_eq!(tree.ok("apply -n -c rnbd.toml"), plan);
    let loaded = fs::read(tree.0.join("class/rnbd-server/ctl/load_rules")).unwrap();
    assert!(loaded.ends_with(b"\ngid:fe80::/64 a\"\\'#]]\xff ro\ncommit\n"));
}

#[test]
fn links_and_the_mode_stay_and_nothing_is_left_behind() {
    let tree = Tree::new();
    let (link, file) = (tree.0.join("link.toml"), tree.0.join("etc/rnbd.toml"));
    let mode = || fs::metadata(&file).unwrap().permissions().mode() & 0o777;
    symlink("etc/rnbd.toml", &link).unwrap();
    tree.ok("allow * a ro -c link.toml");
    assert_eq!(mode(), 0o644);
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    tree.ok("allow * b ro -c link.toml");
    assert_eq!(mode(), 0o640);
    assert!(link.is_symlink());
    let rules = table("*", "a", "ro") + &table("*", "b", "ro");
    assert_eq!(
        fs::read_to_string(&file).unwrap(),
        format!("[server]\n{rules}")
    );
    assert_eq!(fs::read_dir(tree.0.join("etc")).unwrap().count(), 1);
}

#[test]
fn edits_at_the_same_time_all_last() {
    let tree = Tree::new();
    tree.put("rnbd.toml", "[server]\n");
    let spawn = |n| {
        let mut command = tree.command(&format!("allow * d{n} ro -c rnbd.toml"));
        command.stdout(Stdio::null()).spawn().unwrap()
    };
    for mut child in (0..20).map(spawn).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(tree.get("rnbd.toml").matches("device").count(), 20);
    let loads = tree.server("load_rules");
    assert_eq!(
        loads.rsplit("begin").next().unwrap().matches(" ro").count(),
        20
    );
}

#[test]
fn a_file_with_a_mistake_is_left_alone() {
    let tree = Tree::new();
    tree.put("rnbd.toml", "\n[sever]");
    tree.fails("allow * a ro -c rnbd.toml", 2, "line 2");
    assert_eq!(tree.get("rnbd.toml"), "[sever]");
    assert_eq!(tree.server("load_rules") + &tree.server("allow"), "");
}
