// SPDX-License-Identifier: GPL-2.0

//! Generates the C interface with the `bindgen` command, which the modules need anyway.

use std::{env, path::Path, process::Command};

const FUNCTIONS: &str =
    "rdma_.*|ibv_((de)?alloc_pd|(create|destroy)_(cq|ah)|(de)?reg_mr|query_gid)";

fn main() {
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let status = Command::new("bindgen")
        .args(["sys.h", "--rust-target", "1.82", "--formatter", "none"])
        .args(["--with-derive-default", "--no-derive-debug"])
        .args([
            "--no-doc-comments",
            "--no-layout-tests",
            "--no-prepend-enum-name",
        ])
        .args(["--allowlist-function", FUNCTIONS])
        .args(["--allowlist-type", "ibv_(access|send|wc)_flags"])
        .arg("--output")
        .arg(Path::new(&out).join("sys.rs"))
        .status()
        .expect("bindgen must be on PATH: source selftests/lab/env.sh");
    assert!(status.success(), "bindgen failed; it needs librdmacm-dev");
    println!("cargo::rerun-if-changed=sys.h");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=rdmacm");
}
