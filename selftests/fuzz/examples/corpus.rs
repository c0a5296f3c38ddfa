// SPDX-License-Identifier: GPL-2.0

//! Writes each parser's sample to `DIRECTORY/TARGET/PARSER`, for a fuzzer to start from.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let top = env::args_os().nth(1).map(PathBuf::from);
    let top = top.ok_or(io::Error::other("usage: corpus DIRECTORY"))?;
    for (target, parsers) in rnbd_fuzz::TARGETS {
        let directory = top.join(target);
        fs::create_dir_all(&directory)?;
        for (pick, parser) in (0u8..).zip(parsers) {
            let input = [vec![pick], (parser.sample)()].concat();
            fs::write(directory.join(parser.name), input)?;
        }
    }
    Ok(())
}
