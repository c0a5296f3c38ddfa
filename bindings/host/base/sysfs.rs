// SPDX-License-Identifier: GPL-2.0

//! Each host's sysfs, with [`read`] and [`write()`] for a test to use as an admin would.

#[allow(dead_code, reason = "files have no modes here")]
#[path = "../../base/sysfs/attr.rs"]
mod attr;
#[path = "../../base/sysfs/page.rs"]
mod page;

pub use attr::Attr;
pub use page::Page;

use attr::{Handler, Handlers};
use core::{cell::RefCell, fmt};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sched::{self, Host, Key},
    sync::Arc,
};
use std::{collections::BTreeMap, rc::Rc};

#[derive(Clone)]
enum Content {
    Directory,
    Link(String),
    File(Arc<dyn Handler>, &'static ThisModule),
    Listing(Rc<dyn Fn(&mut Lines) -> Result>),
}

/// Paths are used again, but numbers are not.
#[derive(Default)]
struct Tree {
    entries: BTreeMap<(Host, String), (usize, Content)>,
    made: usize,
    /// The entries in which a call is running that their removal waits for.
    active: Vec<usize>,
}

thread_local! {
    // Dropping an entry runs the drivers' code, which only a task may.
    static TREE: &'static RefCell<Tree> = Box::leak(Box::default());
}

fn tree<R>(f: impl FnOnce(&mut Tree) -> R) -> R {
    TREE.with(|tree| f(&mut tree.borrow_mut()))
}

/// An entry. Dropping it removes it with everything below, and waits for the calls there.
struct Entry {
    place: (Host, String),
    number: usize,
}

impl Entry {
    fn new(path: String, content: Content) -> Result<Self> {
        sched::might_sleep();
        sched::point();
        let place = (sched::host(), path);
        if tree(|tree| tree.entries.contains_key(&place)) {
            return Err(EEXIST);
        }
        tree(|tree| {
            tree.made += 1;
            let number = tree.made;
            tree.entries.insert(place.clone(), (number, content));
            Ok(Self { place, number })
        })
    }

    fn exists(&self) -> bool {
        tree(|tree| tree.entries.get(&self.place).map(|entry| entry.0)) == Some(self.number)
    }

    fn add(&self, name: &[u8], content: Content) -> Result<Self> {
        let path = join(&self.place.1, name)?;
        kernel::alloc::attempt()?;
        self.exists().then_some(()).ok_or(ENOENT)?;
        sched::undisturbed(|| Self::new(path, content))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        sched::might_sleep();
        sched::point();
        if !self.exists() {
            return;
        }
        let (host, path) = &self.place;
        let below = (*host, format!("{path}/"))..(*host, format!("{path}0"));
        let removed: Vec<_> = tree(|tree| {
            let places = tree.entries.range(below).map(|(place, _)| place.clone());
            let places: Vec<_> = places.chain([self.place.clone()]).collect();
            let removed = places.iter().filter_map(|place| tree.entries.remove(place));
            removed.collect()
        });
        for (number, _) in &removed {
            while tree(|tree| tree.active.contains(number)) {
                sched::wait(Key::new("a call in sysfs", *number), None);
            }
        }
    }
}

fn join(parent: &str, name: &[u8]) -> Result<String> {
    if matches!(name, b"" | b"." | b"..") || name.iter().any(|byte| matches!(byte, 0 | b'/')) {
        return Err(EINVAL);
    }
    Ok(format!("{parent}/{}", String::from_utf8_lossy(name)))
}

pub struct Dir {
    entry: Entry,
    owner: &'static ThisModule,
    files: Vec<Entry>,
}

impl Dir {
    /// Makes a directory that Linux itself would, such as `/sys/block/rnbd0`.
    pub fn at(path: String, owner: &'static ThisModule) -> Result<Self> {
        Self::with(
            Entry::new(path, Content::Directory)?,
            Handlers::new(),
            owner,
        )
    }

    fn with(entry: Entry, handlers: Handlers, owner: &'static ThisModule) -> Result<Self> {
        let files = Vec::new();
        let mut this = Self {
            entry,
            owner,
            files,
        };
        for handler in handlers {
            this.add_file(handler.name(), Content::File(handler, owner))?;
        }
        Ok(this)
    }

    fn add_file(&mut self, name: &CStr, content: Content) -> Result {
        self.files.push(self.entry.add(name.to_bytes(), content)?);
        Ok(())
    }

    pub fn child<T: Send + Sync>(
        &self,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Self> {
        let handlers = attr::bind(data, attrs)?;
        let entry = self.entry.add(name, Content::Directory)?;
        Self::with(entry, handlers, self.owner)
    }

    pub fn empty_child(&self, name: &[u8]) -> Result<Self> {
        let entry = self.entry.add(name, Content::Directory)?;
        Self::with(entry, Handlers::new(), self.owner)
    }

    pub fn add_listing(
        &mut self,
        name: &'static CStr,
        show: impl Fn(&mut Lines) -> Result + Send + Sync + 'static,
    ) -> Result {
        self.add_file(name, Content::Listing(Rc::new(show)))
    }

    /// Adds a symbolic link to the path `target`.
    pub fn link_to(&self, name: &[u8], target: String) -> Result<Link> {
        let _entry = self.entry.add(name, Content::Link(target))?;
        Ok(Link { _entry })
    }
}

pub struct Link {
    _entry: Entry,
}

/// Its devices appear on the host that adds them, so hosts can share a class that is in a static.
pub struct Class {
    path: String,
    owner: &'static ThisModule,
}

impl Class {
    pub fn new(name: &'static CStr, owner: &'static ThisModule) -> Result<Arc<Self>> {
        let path = join("/sys/class", name.to_bytes())?;
        Ok(Arc::new(Self { path, owner }, GFP_KERNEL)?)
    }

    pub fn device<T: Send + Sync>(
        &self,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Dir> {
        let handlers = attr::bind(data, attrs)?;
        let entry = Entry::new(join(&self.path, name)?, Content::Directory)?;
        Dir::with(entry, handlers, self.owner)
    }
}

#[derive(Default)]
pub struct Lines(String);

impl Lines {
    pub fn append(&mut self, other: &Self) -> Result {
        self.0 += &other.0;
        Ok(())
    }

    pub fn write_fmt(&mut self, args: fmt::Arguments<'_>) -> Result {
        fmt::write(&mut self.0, args).map_err(|_| ENOMEM)
    }
}

/// Calls `f` with what is at `path`. Unless the call is `detached`, a removal waits for it.
fn enter<R>(
    path: &str,
    detached: impl FnOnce(&Content) -> bool,
    f: impl FnOnce(&Content) -> Result<R>,
) -> Result<R> {
    let place = (sched::host(), path.to_owned());
    let (number, content) = tree(|tree| tree.entries.get(&place).cloned()).ok_or(ENOENT)?;
    if detached(&content) {
        return f(&content);
    }
    tree(|tree| tree.active.push(number));
    let result = f(&content);
    drop(content);
    tree(|tree| {
        let call = tree.active.iter().position(|other| *other == number);
        call.map(|call| tree.active.remove(call))
    });
    sched::wake(Key::new("a call in sysfs", number));
    result
}

/// Reads a file, or the target of a link, without the final newline.
pub fn read(path: &str) -> Result<String> {
    let show = |content: &Content| match content {
        Content::Directory => Err(EINVAL),
        Content::Link(target) => Ok(target.clone()),
        Content::Listing(show) => {
            let mut lines = Lines::default();
            show(&mut lines).map(|()| lines.0)
        }
        Content::File(handler, _) => {
            let mut buffer = vec![0; PAGE_SIZE];
            // SAFETY: The buffer is a page, and is next used after the last use of this.
            let mut page = unsafe { Page::from_raw(buffer.as_mut_ptr()) };
            handler.show(&mut page)?;
            let len = page.written();
            Ok(String::from_utf8_lossy(&buffer[..len]).into())
        }
    };
    enter(path, |_| false, show).map(|text| text.trim_end().into())
}

/// Writes a line to a file.
pub fn write(path: &str, text: &str) -> Result {
    kernel::note!("echo '{}' > {path}", text.escape_debug());
    let line = format!("{text}\n");
    let detached = |content: &Content| matches!(content, Content::File(h, _) if h.is_detached());
    let result = enter(path, detached, |content| match content {
        Content::File(handler, owner) if handler.is_detached() => owner
            .with_reference(|| handler.store(line.as_bytes()))
            .unwrap_or(Err(ENODEV)),
        Content::File(handler, _) => handler.store(line.as_bytes()),
        Content::Directory | Content::Link(_) | Content::Listing(_) => Err(EACCES),
    });
    kernel::note!("{path}: {result:?}");
    result
}

/// The paths of everything below `directory`, at any depth.
pub fn find(directory: &str) -> Vec<String> {
    let host = sched::host();
    let below = (host, format!("{directory}/"))..(host, format!("{directory}0"));
    tree(|tree| {
        let entries = tree.entries.range(below);
        entries.map(|((_, path), _)| path.clone()).collect()
    })
}
