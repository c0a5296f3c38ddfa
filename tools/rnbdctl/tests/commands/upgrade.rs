// SPDX-License-Identifier: GPL-2.0

//! What `upgrade` and `doctor` find before anything is unloaded.

use std::{fs, process::Command};

use crate::tree::{Tree, SERVER};

const RELEASE: &str = "7.3.8-9";
const MODULES: [&str; 3] = ["rdma_rust_base", "rnbd_server", "rnbd_client"];
const PATH: &str = "class/rtrs-server/hv1/paths/ip:192.0.2.9@ip:192.0.2.1";
const RULE: &str = r#"server.allow = [{ client = "192.0.2.9", device = "vm1", access = "rw" }]"#;
const UPGRADE: &str = "upgrade --dry-run -c rnbd.toml";

impl Tree {
    fn create(&self, file: &str, content: &str) {
        fs::create_dir_all(self.0.join(file).parent().unwrap()).unwrap();
        self.put(file, content);
    }

    fn install(&self, module: &str, build: &str, release: &str) {
        let source = format!(
            ".section .note.gnu.build-id\n.ascii \"0123456789abcdef{build}\"\n\
             .section .modinfo\n.asciz \"vermagic={release} SMP\", \"parm=claims_file:\"\n"
        );
        self.put("module.s", source);
        let file = format!("lib/modules/{RELEASE}/updates/{module}.ko");
        self.create(&file, "");
        let mut assembler = Command::new("as");
        assembler
            .current_dir(&self.0)
            .args(["module.s", "-o", &file]);
        assert!(assembler.status().unwrap().success());
    }

    /// A server with one current client, and with `build` installed in place of "old".
    fn upgradable(build: &str) -> Self {
        let tree = Self::new();
        let devices = format!("{SERVER}/devices");
        for gone in ["block", "class/rtrs-client", "class/rtrs-server", &devices] {
            fs::remove_dir_all(tree.0.join(gone)).unwrap();
        }
        let export = format!("{devices}/dm-0/sessions/hv1");
        for (dir, file, content) in [
            (PATH, "src_addr", "ip:192.0.2.9"),
            (PATH, "dst_addr", "ip:192.0.2.1"),
            (PATH, "stats/rdma", "1 2 3 4"),
            (PATH, "extensions", "fence mailbox"),
            (&export, "mapping_path", "vm1"),
            (&export, "access_mode", "rw"),
            ("proc/sys/kernel", "osrelease", RELEASE),
            (".", "rnbd.toml", RULE),
        ] {
            tree.create(&format!("{dir}/{file}"), content);
        }
        let mut index = String::new();
        for module in MODULES {
            tree.create(&format!("module/{module}/version"), "0.1-rust");
            let note = format!("module/{module}/notes/.note.gnu.build-id");
            tree.create(&note, "0123456789abcdefold");
            tree.install(module, build, RELEASE);
            index += &format!("updates/{module}.ko: updates/rdma_rust_base.ko\n");
        }
        tree.put(&format!("lib/modules/{RELEASE}/modules.dep"), index);
        tree
    }

    /// It must refuse with `words` and plan nothing, and go on with `--force` only if that may.
    #[track_caller]
    fn refuses_upgrade(&self, words: &str, yields: bool) {
        let (plan, error) = self.run(UPGRADE, 1);
        assert!(plan.is_empty() && error.contains(words), "{plan}{error}");
        let (plan, error) = self.run(&format!("{UPGRADE} --force"), (!yields).into());
        assert!(
            plan.is_empty() != yields && error.contains(words),
            "{plan}{error}"
        );
    }

    fn diagnosis(&self) -> String {
        let output = self.command("doctor -c rnbd.toml").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }
}

#[test]
fn only_another_build_is_loaded_and_the_server_is_away_for_the_shortest_time() {
    let same = Tree::upgradable("old");
    same.fails(UPGRADE, 0, "the loaded modules are the installed ones");
    assert!(!same.diagnosis().contains("rnbdctl upgrade"));
    let plan = "would unload rnbd_client\nwould unload rnbd_server\nwould unload rdma_rust_base\n\
        would load rdma_rust_base\nwould load rnbd_server\n\
        would restore the exports, the keys and the allow-list\nwould load rnbd_client\n";
    assert_eq!(same.ok(&format!("{UPGRADE} --reload")), plan);

    let tree = Tree::upgradable("new");
    assert_eq!(tree.run(UPGRADE, 0), (plan.into(), String::new()));
    assert!(tree
        .diagnosis()
        .contains("than the loaded rdma_rust_base, rnbd_server, rnbd_client"));
    assert!(!tree.0.join("run").exists());
    tree.fails("upgrade", 2, "needs --dry-run");
}

#[test]
fn what_would_not_ride_it_out_needs_force() {
    let (extensions, hosts) = (format!("{PATH}/extensions"), format!("{SERVER}/hosts"));
    for (file, content, words) in [
        (
            &*extensions,
            "none",
            "session hv1: its client is C or older",
        ),
        (
            &extensions,
            "fence",
            "session hv1: its client is C or older",
        ),
        ("rnbd.toml", "[server]", "would cut off vm1@hv1"),
        (&hosts, "hv2 00ff 1", "host hv2: the file lacks a key"),
    ] {
        let tree = Tree::upgradable("new");
        tree.put(file, content);
        tree.refuses_upgrade(words, true);
    }
    let tree = Tree::upgradable("new");
    tree.set_server("claims", "00aa attached dm-0 yes rw ip:192.0.2.9 hv1 vm1");
    tree.set_server("record", "unwritable");
    tree.refuses_upgrade("the record cannot be written", true);
}

#[test]
fn an_earlier_server_may_have_patterns_and_rules_that_it_does_not_show() {
    let tree = Tree::upgradable("new");
    fs::remove_file(tree.0.join(SERVER).join("rules")).unwrap();
    tree.set_server("allow", "ip:192.0.2.9 vm* rw\nip:192.0.2.9 vm1 rw");
    tree.ok(UPGRADE);
    tree.set_server("allow", "ip:192.0.2.9 vm1 rw\n# and 7 more");
    tree.refuses_upgrade("does not show 7 of its rules", true);
}

#[test]
fn the_state_of_an_upgrade_by_another_rnbdctl_is_not_misread() {
    let tree = Tree::upgradable("new");
    tree.create(
        "run/rnbd/upgrade.json",
        r#"{"version": 2, "modules": [], "sessions": []}"#,
    );
    tree.refuses_upgrade("another rnbdctl has written it", false);
}

#[test]
fn a_path_that_is_down_is_named() {
    let (tree, client) = (Tree::upgradable("new"), Tree::new());
    for part in ["block", "class/rtrs-client"] {
        fs::rename(client.0.join(part), tree.0.join(part)).unwrap();
    }
    tree.refuses_upgrade("198.51.100.2 of one: it is down", true);
}

#[test]
fn an_own_disk_needs_force_and_must_be_well_and_unused() {
    let tree = Tree::upgradable("new");
    fs::rename(Tree::new().0.join("block"), tree.0.join("block")).unwrap();
    tree.refuses_upgrade("/dev/rnbd0 (/vg/vm1@one): this host's own disk", true);
    tree.disk(&["state=closed"]);
    tree.refuses_upgrade("recover or unmap it first", false);
    tree.disk(&["state=open"]);
    tree.create("block/rnbd0/holders/md0", "");
    tree.refuses_upgrade("held by md0", false);
}

#[test]
fn nothing_is_unloaded_for_modules_that_are_missing_or_unfit() {
    let index = format!("lib/modules/{RELEASE}/modules.dep");
    let edited = |old: &str, new: &str| {
        let tree = Tree::upgradable("new");
        tree.put(&index, tree.get(&index).replace(old, new));
        tree
    };
    let line = "updates/rnbd_server.ko: updates/rdma_rust_base.ko";
    edited(line, "kernel/rnbd_server.ko: kernel/rtrs_core.ko")
        .refuses_upgrade("the Rust rnbd_server is not installed", false);
    edited(line, &format!("{line} kernel/ib_core.ko"))
        .refuses_upgrade("ib_core.ko, which is gone", false);

    let tree = edited("updates/rnbd_server.ko", "updates/dkms/rnbd_server.ko");
    tree.install("dkms/rnbd_server", "new", RELEASE);
    tree.refuses_upgrade("two installations", false);
    tree.install("dkms/rnbd_server", "new", "7.3.8-8");
    tree.refuses_upgrade("was not built for Linux 7.3.8-9", false);
    tree.put(
        &format!("lib/modules/{RELEASE}/updates/dkms/rnbd_server.ko"),
        "torn",
    );
    tree.refuses_upgrade("dkms/rnbd_server.ko: ", false);
}

#[test]
fn an_nfs_mount_or_a_foreign_module_stops_it() {
    let tree = Tree::upgradable("new");
    tree.create(
        "proc/self/mounts",
        "a:/ /srv nfs4 rw,proto=rdma 0 0\nb:/ /tcp nfs rw,proto=tcp 0 0",
    );
    tree.ok(UPGRADE);
    tree.create("module/rpcrdma_rust/version", "0.1-rust");
    tree.install("rpcrdma_rust", "new", RELEASE);
    let index = format!("lib/modules/{RELEASE}/modules.dep");
    tree.put(
        &index,
        tree.get(&index) + "\nupdates/rpcrdma_rust.ko: updates/rdma_rust_base.ko",
    );
    tree.refuses_upgrade("NFS uses rpcrdma_rust on /srv", false);
    assert!(!tree.run(UPGRADE, 1).1.contains("/tcp"));
    tree.put("proc/self/mounts", "");
    tree.create("module/rdma_rust_base/holders/rtrs_echo", "");
    tree.refuses_upgrade("rtrs_echo uses rdma_rust_base", false);
}

#[test]
fn doctor_names_a_newer_kernel_that_lacks_the_modules() {
    let tree = Tree::upgradable("old");
    let ours = tree.get(&format!("lib/modules/{RELEASE}/modules.dep"));
    let c = "kernel/rnbd_server.ko: kernel/rtrs_core.ko";
    for (release, index) in [("7.3.8-8", c), ("7.3.8-10", c), ("7.4.0", &ours)] {
        tree.create(&format!("lib/modules/{release}/kernel/a.ko"), "");
        tree.create(&format!("lib/modules/{release}/modules.dep"), index);
    }
    tree.create("lib/modules/7.5.0/build", "");
    let text = tree.diagnosis();
    let found: Vec<_> = text.lines().filter(|line| line.contains("newer")).collect();
    let line = "warn  kernel   these are not built for the newer Linux 7.3.8-10: \
        rdma_rust_base, rnbd_server, rnbd_client";
    assert_eq!(found, [line]);
}
