// SPDX-License-Identifier: GPL-2.0

//! How the file's rules reach the kernel, and when they do not.

use std::{fs, os::unix::fs::symlink};

use crate::{
    editing::table,
    tree::{Tree, SERVER},
    SHIPPED,
};

const AWAY: &str = r"0123 away dm-1 yes rw ip:192.0.2.8 far\x20off vm2";

impl Tree {
    /// A server that has `rules`, both in the kernel and in its file.
    pub fn serving(rules: &[&str]) -> Self {
        let tree = Self::new();
        fs::remove_dir_all(tree.0.join("class/rtrs-server")).unwrap();
        fs::create_dir(tree.0.join("exports")).unwrap();
        let search_path = tree.0.join("exports").display().to_string();
        tree.put("module/rnbd_server/parameters/dev_search_path", search_path);
        tree.set_server("rules", &rules.join("\n"));
        tree.configure(rules);
        tree
    }

    fn configure(&self, rules: &[&str]) {
        let tables = rules.iter().map(|rule| {
            let words: Vec<_> = rule.split(' ').collect();
            table(words[0], words[1], words[2])
        });
        self.put(
            "rnbd.toml",
            format!("[server]\n{}", tables.collect::<String>()),
        );
    }

    /// Gives the server a session, named as its one device, with a path from each address.
    pub fn connect(&self, device: &str, mode: &str, addresses: &[&str]) {
        self.connect_as(device, device, mode, addresses);
    }

    pub fn connect_as(&self, session: &str, device: &str, mode: &str, addresses: &[&str]) {
        let put = |directory: &str, file: &str, content: &str| {
            fs::create_dir_all(self.0.join(directory)).unwrap();
            self.put(&format!("{directory}/{file}"), content);
        };
        let export = format!("{SERVER}/devices/{device}/sessions/{session}");
        put(&export, "mapping_path", device);
        put(&export, "access_mode", mode);
        for address in addresses {
            let path = format!("class/rtrs-server/{session}/paths/{address}");
            put(&path, "src_addr", &format!("ip:{address}"));
            put(&path, "dst_addr", "ip:192.0.2.254");
            put(&format!("{path}/stats"), "rdma", "0 0 0 0");
        }
    }

    /// The list that was last committed, which the kernel shows from now on.
    #[track_caller]
    pub fn loaded(&self) -> Vec<String> {
        let text = self.server("load_rules");
        let (_, last) = text.rsplit_once("begin\n").expect("no list was loaded");
        let rules = last.strip_suffix("commit").expect("it was not committed");
        self.set_server("rules", rules);
        self.set_server("access_control", "on");
        self.set_server("load_rules", "");
        rules.lines().map(String::from).collect()
    }

    fn nothing_was_written(&self) -> bool {
        ["load_rules", "allow", "revoke"].map(|file| self.server(file)) == [""; 3]
    }
}

#[test]
fn a_handover_lasts_through_apply_and_a_boot() {
    let tree = Tree::serving(&["ip:192.0.2.1 vm1 rw"]);
    tree.connect("vm1", "rw", &["192.0.2.1"]);
    let steps = tree.ok("revoke 192.0.2.1 vm1 -c rnbd.toml");
    assert!(steps.ends_with("cut off vm1@vm1\n"), "{steps}");
    assert_eq!(tree.loaded(), [""; 0]);
    tree.ok("allow 192.0.2.2 vm1 rw -c rnbd.toml");
    assert_eq!(tree.loaded(), ["ip:192.0.2.2 vm1 rw"]);
    assert_eq!(tree.ok("apply -c rnbd.toml"), "");
    tree.set_server("rules", "");
    tree.set_server("access_control", "pending");
    tree.ok("apply -c rnbd.toml");
    assert_eq!(tree.loaded(), ["ip:192.0.2.2 vm1 rw"]);
    tree.fails("revoke 192.0.2.1 vm1 -c rnbd.toml", 1, "no such rule");
}

#[test]
fn a_revoke_cuts_one_host_out_of_a_prefix_and_an_allow_puts_it_back() {
    let prefix = "ip:192.0.2.0/24 vm1 rw";
    let tree = Tree::serving(&[prefix, "ip:192.0.2.1 vm1 ro"]);
    tree.ok("revoke 192.0.2.1 vm1 -c rnbd.toml");
    assert_eq!(tree.loaded(), [prefix, "ip:192.0.2.1 vm1 none"]);
    assert_eq!(tree.ok("revoke 192.0.2.1 vm1 -c rnbd.toml"), "");
    tree.fails(
        "allow 192.0.2.1 * rw -c rnbd.toml",
        0,
        "'ip:192.0.2.1 vm1 none'",
    );
    tree.ok("allow 192.0.2.1 vm1 rw -c rnbd.toml");
    assert_eq!(tree.loaded()[1], "ip:192.0.2.1 vm1 rw");
    tree.ok("revoke 192.0.2.0/24 * -c rnbd.toml");
    assert_eq!(tree.loaded(), [""; 0]);
}

#[test]
fn a_revoke_fails_while_another_name_leads_to_the_device() {
    let revoke = "revoke 192.0.2.1 vm1 -c rnbd.toml";
    for grant in ["ip:192.0.2.0/24 alias rw", "* * rw"] {
        let rules = ["ip:192.0.2.1 vm1 rw", grant];
        let tree = Tree::serving(&rules);
        tree.put("exports/vm1", "");
        tree.put("exports/alias", "");
        tree.ok(revoke);

        tree.configure(&rules);
        fs::remove_file(tree.0.join("exports/alias")).unwrap();
        symlink("vm1", tree.0.join("exports/alias")).unwrap();
        tree.fails(revoke, 1, "may still write by the name alias");
        assert!(!tree.loaded().contains(&rules[0].into()));
        tree.ok("revoke 192.0.2.1 alias -c rnbd.toml");
    }
    let tree = Tree::serving(&["* * rw"]);
    tree.put("module/rnbd_server/parameters/dev_search_path", "/");
    tree.fails(revoke, 1, "by any other name, through the rule '* * rw'");
    tree.ok("revoke 192.0.2.1 * -c rnbd.toml");
}

#[test]
fn a_revoke_fails_while_the_host_has_another_address() {
    let tree = Tree::serving(&["ip:192.0.2.0/24 vm1 rw", "ip:192.0.2.0/24 vm2 rw"]);
    tree.connect("vm1", "rw", &["192.0.2.1", "192.0.2.2"]);
    let words = "may still write from ip:192.0.2.2, another address of session vm1";
    tree.fails("revoke 192.0.2.1 vm1 -c rnbd.toml", 1, words);
    tree.loaded();
    tree.ok("revoke 192.0.2.2 vm1 -c rnbd.toml");
    tree.loaded();
    tree.set_server("claims", &AWAY.replace(".8", ".8,ip:192.0.2.9"));
    tree.fails("revoke 192.0.2.8 * -c rnbd.toml", 1, "from ip:192.0.2.9");
}

#[test]
fn a_revoke_does_what_it_can_when_a_step_fails() {
    let (rule, revoke) = ("ip:192.0.2.1 vm1 rw", "revoke 192.0.2.1 vm1 -c rnbd.toml");
    let tree = Tree::serving(&[rule]);
    tree.put("rnbd.toml", "[sever]");
    tree.fails(revoke, 1, "cannot make the revoke last");
    assert_eq!(tree.server("revoke"), "ip:192.0.2.1 vm1");

    tree.configure(&[rule]);
    fs::remove_file(tree.0.join("module/rnbd_server/version")).unwrap();
    tree.fails("allow * a ro -c rnbd.toml", 1, "admits everybody");
    tree.fails(revoke, 1, "admits everybody");
    assert_eq!(tree.get("rnbd.toml"), "[server]");

    fs::remove_dir_all(tree.0.join(SERVER)).unwrap();
    tree.fails("allow 192.0.2.1 vm1 rw -c rnbd.toml", 0, "not loaded");
    tree.fails(revoke, 0, "not loaded");
    assert_eq!(tree.get("rnbd.toml"), "[server]");
}

#[test]
fn a_mapping_whose_rule_is_only_in_the_kernel_is_spared() {
    let tree = Tree::serving(&["ip:192.0.2.1 vm1 rw", "ip:192.0.2.2 vm2 rw"]);
    tree.configure(&["ip:192.0.2.2 vm2 rw"]);
    tree.connect("vm1", "rw", &["192.0.2.1"]);
    tree.fails(
        "allow 192.0.2.3 vm3 rw -c rnbd.toml",
        0,
        "would cut off vm1@vm1",
    );
    tree.fails(
        "revoke 192.0.2.2 vm2 -c rnbd.toml",
        0,
        "would cut off vm1@vm1",
    );
    assert_eq!(tree.server("allow"), "ip:192.0.2.3 vm3 rw");
    assert_eq!(tree.server("revoke"), "ip:192.0.2.2 vm2");
    assert_eq!(tree.server("load_rules"), "");
    let steps = tree.ok("allow 192.0.2.3 vm3 rw -c rnbd.toml --force");
    assert!(steps.ends_with("cut off vm1@vm1\n"), "{steps}");
    assert_eq!(tree.loaded(), ["ip:192.0.2.3 vm3 rw"]);
}

#[test]
fn a_list_that_is_off_is_not_switched_on_over_a_mapping() {
    let tree = Tree::serving(&[]);
    tree.set_server("access_control", "off");
    tree.connect("vm1", "rw", &["192.0.2.1", "192.0.2.2"]);
    tree.fails("allow 192.0.2.1 vm2 rw -c rnbd.toml", 1, "cut off vm1@vm1");
    tree.fails(
        "allow 192.0.2.1 vm1 rw -c rnbd.toml",
        1,
        "from ip:192.0.2.2",
    );
    tree.fails("revoke 192.0.2.7 vm1 -c rnbd.toml", 1, "may still write");
    tree.fails("revoke 192.0.2.1 vm1 -c none.toml", 1, "may still write");
    assert!(tree.nothing_was_written());
    assert_eq!(tree.get("rnbd.toml"), "[server]");
    tree.ok("allow 192.0.2.0/24 vm1 rw -c rnbd.toml");
    assert_eq!(tree.loaded(), ["ip:192.0.2.0/24 vm1 rw"]);
}

#[test]
fn apply_names_what_it_would_cut() {
    for (rule, cut) in [
        ("ip:192.0.3.0/24 * rw", "cut off vm1@vm1"),
        ("ip:192.0.2.0/24 * ro", "make vm1@vm1 read-only"),
        (
            "ip:192.0.2.1 * rw",
            "close the path of vm1@vm1 from ip:192.0.2.2",
        ),
        ("ip:192.0.2.0/24 vm1 rw", r"end the claim of vm2@far\x20off"),
    ] {
        let tree = Tree::serving(&["ip:192.0.2.0/24 * rw"]);
        tree.connect("vm1", "rw", &["192.0.2.1", "192.0.2.2"]);
        tree.set_server("claims", AWAY);
        tree.configure(&[rule]);
        tree.fails("apply -c rnbd.toml", 1, cut);
        tree.fails("apply -n -c rnbd.toml", 1, cut);
        assert!(tree.ok("apply -nf -c rnbd.toml").contains(cut));
        assert!(tree.nothing_was_written());
        assert!(tree.ok("apply --force -c rnbd.toml").contains(cut));
        assert_eq!(tree.loaded(), [rule]);
    }
}

#[test]
fn a_claim_without_a_rule_keeps_nobody_else_waiting_at_boot() {
    let tree = Tree::serving(&[]);
    tree.set_server("access_control", "pending");
    tree.set_server("claims", AWAY);
    tree.configure(&["* vm1 rw", "ip:192.0.2.1 * none"]);
    tree.fails("apply --retry -c rnbd.toml", 1, "end the claim of vm2@");
    assert_eq!(tree.server("allow"), "ip:192.0.2.1 * none\n* vm1 rw");
    assert_eq!(tree.server("load_rules"), "");
}

#[test]
fn a_file_without_the_table_is_no_silent_success() {
    let apply = "apply --retry -c rnbd.toml";
    for text in ["", SHIPPED] {
        let tree = Tree::serving(&["* vm1 rw"]);
        tree.put("rnbd.toml", text);
        tree.fails(apply, 1, "no [server] table, but the kernel has rules");
        assert!(tree.nothing_was_written());
        tree.ok("apply --force -c rnbd.toml");
        assert_eq!(tree.loaded(), [""; 0]);

        tree.set_server("access_control", "pending");
        tree.fails(apply, 0, "every client is told to wait");
        tree.set_server("claims", AWAY);
        tree.fails(apply, 1, "vm2@far");
        assert!(tree.nothing_was_written());
    }
    let tree = Tree::serving(&["* vm1 rw"]);
    tree.configure(&[]);
    assert_eq!(tree.ok(apply), "revoke * vm1\n");
    assert_eq!(tree.loaded(), [""; 0]);
}

#[test]
fn thousands_of_rules_are_loaded_and_shown() {
    let rules = Vec::from_iter((0..4097).map(|n| format!("ip:192.0.2.1 volumes/{n} rw")));
    let tree = Tree::serving(&[]);
    tree.configure(&rules.iter().map(String::as_str).collect::<Vec<_>>());
    tree.ok("apply -c rnbd.toml");
    assert_eq!(tree.loaded(), rules);
    let shown = tree.json("allow");
    assert_eq!(shown["rules"][4096]["device"], "volumes/4096");
    tree.ok("revoke 192.0.2.1 volumes/4096 -c rnbd.toml");
    assert_eq!(tree.loaded(), rules[..4096]);
}
