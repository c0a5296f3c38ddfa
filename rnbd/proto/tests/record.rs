// SPDX-License-Identifier: GPL-2.0

//! Who may write, as the server's record decides it.

use proptest::prelude::*;
use rnbd_proto::{
    access::AccessMode::{self, Migration, ReadWrite, Shared},
    attach::{Bar, Intent::*},
    clients::Clients,
    digest::Digest,
    host,
    identity::Marks,
    name::Name,
    record::{
        mapping_of,
        stored::{self, Content, Damaged, SLOT_LEN},
        ClaimState, Denial, Durability, Observation,
        OpenReason::{self, Plain, Stated},
        Writer, MAX_ADDRESSES, MAX_EVICTED,
    },
};

type Record = rnbd_proto::record::Record<Vec<Option<Writer>>>;

const ANOTHER: Result<bool, Denial> = Err(Denial::Barred(Bar::AnotherWriter));
const LOCAL: Result<bool, Denial> = Err(Denial::Barred(Bar::LocalWriter));
const NO_RECORD: Result<bool, Denial> = Err(Denial::Barred(Bar::NoRecord));
const RETURNING: OpenReason = Plain { returning: true };

/// The mapping of `host` in its `session`th session.
fn writer(host: u8, session: u8, mode: AccessMode) -> Writer {
    let device = Name::new(b"vm1").unwrap();
    let mut uuid = [host; 16];
    uuid[0] = session;
    let mut writer = Writer {
        mapping: mapping_of(&uuid, None, &device),
        mode,
        claim: ClaimState::Attached,
        plain: false,
        write_through: false,
        addresses: [None; MAX_ADDRESSES],
        session: Name::new(b"same on every host").unwrap(),
        device,
    };
    writer.add_address(Clients::v4([10, 0, 0, host]));
    writer
}

fn observation(boot: u8, changed: Option<u64>) -> Observation {
    let label = Digest::of(&[b"disk"]);
    Observation {
        marks: Marks::new(Digest([boot; 16]), Some(label), 1, 0),
        changed,
        counts_from_zero: true,
    }
}

fn blank() -> Record {
    let mut record = Record::new(observation(1, None).marks, vec![None; 2]);
    record.exclusive = true;
    record
}

fn admit(record: &mut Record, writer: &Writer, reason: OpenReason) -> Result<bool, Denial> {
    record.admit(writer, reason, Durability::Kept)
}

/// A record whose one writer has been cut off, after 8 sectors.
fn left_by(writer: &Writer) -> Record {
    let mut record = blank();
    assert_eq!(admit(&mut record, writer, Stated(Map)), Ok(true));
    record.detach(&writer.mapping, Some(8));
    record
}

fn slot(record: &Record, part: usize) -> Vec<u8> {
    let mut bytes = vec![0xff; SLOT_LEN];
    stored::encode(record, part, &mut bytes).unwrap();
    bytes
}

fn read(slot: &[u8]) -> (Content, Record) {
    let mut record = Record::new(Marks::default(), vec![None; 2]);
    (stored::decode(slot, &mut record).unwrap(), record)
}

fn reboot(record: &Record, boot: u8) -> Record {
    let (content, mut loaded) = read(&slot(record, 0));
    assert_eq!(content, Content::Record);
    for part in 1..record.places.len() / 2 {
        let (content, sequel) = read(&slot(record, part));
        if content != Content::Free {
            assert_eq!(content, Content::Sequel(loaded.marks.key()));
            loaded.places.extend(sequel.places);
        }
    }
    loaded.enter_boot(&Digest([boot; 16]));
    loaded
}

#[test]
fn only_an_admin_takes_another_hosts_claim() {
    let (a, a_again, b) = (
        writer(1, 1, ReadWrite),
        writer(1, 2, ReadWrite),
        writer(2, 1, ReadWrite),
    );
    let mut record = left_by(&a);
    for reason in [Stated(MapIfFree), RETURNING] {
        assert_eq!(admit(&mut record, &b, reason), Err(Denial::Claimed));
    }
    assert_eq!(
        admit(&mut record.clone(), &a_again, Stated(MapIfFree)),
        Ok(true)
    );
    let renamed = Writer {
        session: Name::new(b"another").unwrap(),
        ..a_again
    };
    assert_eq!(
        admit(&mut record, &renamed, Stated(MapIfFree)),
        Err(Denial::Claimed)
    );

    assert_eq!(admit(&mut record, &b, Stated(Map)), Ok(true));
    assert_eq!(admit(&mut record, &a, Stated(Force)), Err(Denial::InUse));
    record.forget(&b.mapping);
    for reason in [Stated(Resume), Stated(Adopt), RETURNING] {
        assert_eq!(admit(&mut reboot(&record, 2), &a, reason), ANOTHER);
    }
    assert_eq!(admit(&mut record, &a, Stated(Force)), Ok(true));
}

#[test]
fn a_record_that_is_missing_or_damaged_never_means_nobody() {
    let a = writer(1, 1, ReadWrite);
    assert_eq!(admit(&mut blank(), &a, Stated(Resume)), NO_RECORD);
    assert_eq!(admit(&mut blank(), &a, Stated(Adopt)), Ok(false));
    let damaged = |reason| blank().admit(&a, reason, Durability::Damaged);
    assert_eq!([damaged(Stated(Adopt)), damaged(RETURNING)], [NO_RECORD; 2]);
    assert_eq!(damaged(Stated(MapIfFree)), Err(Denial::Damaged));
    assert_eq!(damaged(Stated(Map)), Ok(true));
    assert_eq!(
        left_by(&a).admit(&a, Stated(Resume), Durability::Damaged),
        Ok(false)
    );
}

#[test]
fn a_migration_outlasts_outages_but_not_a_revoke() {
    let (a, b) = (writer(1, 1, ReadWrite), writer(2, 1, Migration));
    for motives in [[Stated(Map); 2], [Stated(Adopt); 2]] {
        let mut record = blank();
        admit(&mut record, &a, motives[0]).unwrap();
        admit(&mut record, &b, motives[1]).unwrap();
        let mut record = reboot(&record, 2);
        assert_eq!(admit(&mut record, &b, Stated(Resume)), Ok(false));
        assert_eq!(admit(&mut record.clone(), &a, Stated(Resume)), Ok(false));
        let mut both = reboot(&record, 2);
        assert!(both.end_claims(|_| true));
        assert_eq!(admit(&mut both, &b, Stated(Resume)), Ok(false));
        assert_eq!(admit(&mut both, &a, Stated(Resume)), ANOTHER);
        assert!(record.end_claims(|old| old.mapping == a.mapping));
        assert_eq!(admit(&mut record, &a, Stated(Resume)), ANOTHER);
    }
    // Whoever is away when the other comes was not admitted with it.
    let mut record = left_by(&a);
    admit(&mut record, &b, Stated(Map)).unwrap();
    assert_eq!(admit(&mut record, &a, Stated(Resume)), ANOTHER);
}

#[test]
fn the_server_is_a_writer_too() {
    let a = writer(1, 1, ReadWrite);
    let (away, mut ended, mut shared) = (left_by(&a), left_by(&a), left_by(&a));
    ended.end_claims(|_| true);
    shared.exclusive = false;
    for (record, boot, changed, expected) in [
        (&away, 1, Some(8), Ok(false)),
        (&away, 1, Some(16), LOCAL),
        (&away, 1, None, Ok(false)),
        (&away, 2, Some(0), Ok(false)),
        (&away, 2, Some(8), LOCAL),
        (&ended, 1, Some(8), Ok(false)),
        (&ended, 1, Some(16), LOCAL),
        (&ended, 1, None, LOCAL),
        (&ended, 2, Some(0), LOCAL),
        (&shared, 1, Some(16), Ok(false)),
    ] {
        let mut record = reboot(record, boot);
        record.observe(&observation(boot, changed));
        assert_eq!(
            admit(&mut record, &a, Stated(Resume)),
            expected,
            "{boot} {changed:?}"
        );
    }

    // The module was unloaded without a last store.
    let mut resumed = away.clone();
    admit(&mut resumed, &a, Stated(Resume)).unwrap();
    assert!(!reboot(&resumed, 1).observe(&observation(1, Some(16))));

    let mut written = away.clone();
    assert!(written.observe(&observation(1, Some(16))));
    assert_eq!(
        written
            .clone()
            .admit(&a, Stated(Adopt), Durability::Volatile),
        LOCAL
    );
    assert_eq!(admit(&mut written, &a, Stated(Adopt)), Ok(false));
    assert_eq!(written.release(), Err(Denial::InUse));
    let mut released = away.clone();
    released.release().unwrap();
    assert_eq!(admit(&mut released, &a, Stated(Adopt)), LOCAL);
}

#[test]
fn plain_clients_are_the_last_to_be_forgotten() {
    let plain = Writer {
        plain: true,
        ..writer(1, 1, ReadWrite)
    };
    let mut record = left_by(&plain);
    for session in 0..2 * MAX_EVICTED as u8 {
        let next = writer(2, session, ReadWrite);
        admit(&mut record, &next, Stated(Map)).unwrap();
        record.detach(&next.mapping, None);
    }
    assert_eq!(admit(&mut record, &plain, RETURNING), ANOTHER);
    assert_eq!(
        admit(&mut record, &writer(2, 0, ReadWrite), Stated(Resume)),
        NO_RECORD
    );
}

/// The same as [`writer`], in the session `session` of the named host `host`.
fn named(host: &str, session: &str, octet: u8, mode: AccessMode) -> Writer {
    let (plain, name) = (writer(octet, 1, mode), host::Host::new(host.as_bytes()));
    Writer {
        mapping: mapping_of(&[octet; 16], name.as_ref(), &plain.device),
        session: Name::new(format!("{session}.{host}").as_bytes()).unwrap(),
        ..plain
    }
}

#[test]
fn a_claim_of_a_named_host_goes_by_the_name_alone() {
    let a = named("hv1", "s", 1, ReadWrite);
    let nameless = Writer {
        session: Name::new(b"s").unwrap(),
        ..writer(1, 1, ReadWrite)
    };
    let follows = |old, new| admit(&mut left_by(old), new, Stated(MapIfFree));
    let (moved, other) = (
        named("hv1", "t", 2, ReadWrite),
        named("hv2", "s", 1, ReadWrite),
    );
    assert_eq!(follows(&a, &moved), Ok(true));
    assert_eq!(follows(&a, &other), Err(Denial::Claimed));
    assert_eq!(follows(&a, &nameless), Err(Denial::Claimed));
    // A host that has been given a key takes its own claim along.
    assert_eq!(follows(&nameless, &a), Ok(true));
    assert!(a.clients().all(|it| it.host == host::Host::new(b"hv1")));
}

#[test]
fn a_copied_uuid_resumes_no_mapping_of_a_named_host() {
    let a = named("hv1", "s", 1, ReadWrite);
    for copy in [named("hv2", "s", 1, ReadWrite), writer(1, 1, ReadWrite)] {
        assert_eq!(admit(&mut left_by(&a), &copy, Stated(Resume)), NO_RECORD);
    }
    assert_eq!(admit(&mut left_by(&a), &a, Stated(Resume)), Ok(false));
}

/// A record with places for six, which hosts 1 to `count` have attached.
fn shared_by(count: u8) -> Record {
    let mut record = blank();
    record.places.resize(6, None);
    for host in 1..=count {
        let new = writer(host, 1, Shared);
        assert_eq!(admit(&mut record, &new, Stated(MapIfFree)), Ok(true));
    }
    record
}

#[test]
fn those_who_share_ride_out_a_reboot_together() {
    let mut record = reboot(&shared_by(5), 2);
    assert!(record.is_claimed() && !record.is_attached());
    let late = writer(6, 1, Shared);
    assert_eq!(admit(&mut record, &late, Stated(MapIfFree)), Ok(true));
    for host in (1..=5).rev() {
        let old = writer(host, 1, Shared);
        assert_eq!(admit(&mut record, &old, Stated(Resume)), Ok(false));
    }
    let (before, seventh) = (record.clone(), writer(7, 1, Shared));
    assert_eq!(admit(&mut record, &seventh, Stated(Map)), Err(Denial::Full));
    assert_eq!(record, before);
}

#[test]
fn sharing_goes_with_no_other_mode() {
    for mode in [ReadWrite, Migration] {
        let (other, sharer) = (writer(9, 1, mode), writer(3, 1, Shared));
        let mut record = shared_by(3);
        assert_eq!(admit(&mut record, &other, Stated(Map)), Err(Denial::InUse));
        let mut record = reboot(&record, 2);
        assert_eq!(
            admit(&mut record, &other, Stated(MapIfFree)),
            Err(Denial::Claimed)
        );
        assert_eq!(admit(&mut record, &other, Stated(Map)), Ok(true));
        assert_eq!(admit(&mut record, &sharer, Stated(Resume)), ANOTHER);
        assert_eq!(admit(&mut record, &sharer, Stated(Map)), Err(Denial::InUse));
    }
}

#[test]
fn a_sharer_that_maps_anew_takes_only_its_own_place() {
    let mut record = reboot(&shared_by(4), 2);
    let again = writer(3, 2, Shared);
    assert_eq!(admit(&mut record, &again, Stated(MapIfFree)), Ok(true));
    let resumes = |host| admit(&mut record, &writer(host, 1, Shared), Stated(Resume));
    assert_eq!(
        [1, 2, 3, 4].map(resumes),
        [Ok(false), Ok(false), ANOTHER, Ok(false)]
    );
}

#[test]
fn a_mode_changes_only_if_no_claim_stands_against_it() {
    let (a, b) = (writer(1, 1, ReadWrite), writer(2, 1, Migration));
    let mut record = blank();
    for new in [&a, &b] {
        admit(&mut record, new, Stated(Map)).unwrap();
    }
    record.detach(&a.mapping, None);
    for mode in [ReadWrite, Shared] {
        assert_eq!(record.set_mode(&b.mapping, mode), Err(Denial::InUse));
    }
    record.forget(&a.mapping);
    assert_eq!(record.set_mode(&b.mapping, ReadWrite), Ok(()));
    assert_eq!(
        reboot(&record, 2).writer(&b.mapping).unwrap().mode,
        ReadWrite
    );
    let unknown = record.set_mode(&a.mapping, Migration);
    assert_eq!(unknown, Err(Denial::Barred(Bar::NoRecord)));
}

#[test]
fn a_change_of_mode_that_was_not_heard_is_undone_unless_another_has_come() {
    let a = writer(1, 1, ReadWrite);
    let mut record = left_by(&a);
    record.set_mode(&a.mapping, Shared).unwrap();
    let mut joined = record.clone();
    assert_eq!(admit(&mut record, &a, Stated(Resume)), Ok(false));
    assert_eq!(record.writer(&a.mapping).unwrap().mode, ReadWrite);
    admit(&mut joined, &writer(2, 1, Shared), Stated(Map)).unwrap();
    assert_eq!(admit(&mut joined, &a, Stated(Resume)), NO_RECORD);
}

#[test]
fn a_writer_stays_in_its_slot() {
    let mut record = shared_by(5);
    let before = [0, 1, 2].map(|part| slot(&record, part));
    for (bytes, magic) in before.iter().zip(["RNBDCLAM", "RNBDMORE", "RNBDMORE"]) {
        assert!(bytes.starts_with(magic.as_bytes()));
    }
    assert!(stored::is_continued(&before[0]));
    assert!(!stored::is_continued(&slot(&shared_by(2), 0)));
    assert_eq!(before[1][32..48], record.marks.key().0);
    for host in [3, 4] {
        record.forget(&writer(host, 1, Shared).mapping);
    }
    assert_eq!(slot(&record, 0), before[0]);
    assert_eq!(read(&slot(&record, 1)).0, Content::Free);
    assert_eq!(slot(&record, 2), before[2]);
    let left: Vec<_> = (reboot(&record, 2).writers().map(|it| it.mapping)).collect();
    assert_eq!(left, [1, 2, 5].map(|host| writer(host, 1, Shared).mapping));
}

/// What the fixture holds.
fn sample() -> Record {
    let mut record = left_by(&writer(1, 1, ReadWrite));
    let mut second = writer(2, 1, ReadWrite);
    second.add_address(Clients::v6([0xfd; 16]));
    second.add_address(Clients::gid([0xfe; 16]));
    (second.plain, second.write_through) = (true, true);
    for new in [second, writer(3, 1, Migration)] {
        admit(&mut record, &new, Stated(Map)).unwrap();
    }
    for host in [2, 3] {
        record.detach(&writer(host, 1, ReadWrite).mapping, Some(24));
    }
    record.marks.failed_flushes = 5;
    record
}

#[test]
fn a_record_of_version_1_is_read() {
    let hex: Vec<_> = include_str!("claims-1.hex").split_whitespace().collect();
    let bytes: Vec<_> = (hex
        .iter()
        .flat_map(|line| Digest::parse(line.as_bytes()).unwrap().0))
    .collect();
    let mut record = blank();
    assert_eq!(stored::decode(&bytes, &mut record), Ok(Content::Record));
    assert_eq!(record, sample());
    assert_eq!(slot(&record, 0), bytes);
}

#[test]
fn any_flipped_bit_or_cut_is_damage() {
    let mut record = blank();
    for whole in [slot(&sample(), 0), slot(&shared_by(3), 1)] {
        for at in 0..SLOT_LEN {
            let mut bytes = whole.clone();
            bytes[at] ^= 1 << (at % 8);
            assert_eq!(stored::decode(&bytes, &mut record), Err(Damaged));
            assert_eq!(stored::decode(&whole[..at], &mut record), Err(Damaged));
        }
    }
    let mut bytes = [0; SLOT_LEN];
    assert_eq!(stored::decode(&bytes, &mut record), Err(Damaged));
    stored::encode_free(&mut bytes).unwrap();
    assert_eq!(stored::decode(&bytes, &mut record), Ok(Content::Free));
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Map { takeover: bool, migrates: bool },
    Reopen,
    CutOff,
    Unmap,
    Revoke,
    Release,
    Reboot,
}

fn step() -> impl Strategy<Value = (Step, usize)> {
    use Step::*;
    let step = prop_oneof![
        3 => any::<(bool, bool)>().prop_map(|(takeover, migrates)| Map { takeover, migrates }),
        8 => prop::sample::select(vec![Reopen, Reopen, Reopen, CutOff, CutOff, CutOff]),
        4 => prop::sample::select(vec![Unmap, Revoke, Release, Reboot]),
    ];
    (step, 0..3usize)
}

/// A host's mapping, and what the model knows that the record must work out.
struct Host {
    writer: Writer,
    attached: bool,
    /// Somebody has come to the device while it was away.
    overtaken: bool,
    /// An admin has ended its claim since it was last attached.
    revoked: bool,
}

proptest! {
    /// Host 0 is a plain client.
    #[test]
    fn a_mapping_goes_on_exactly_if_nobody_came_while_it_was_away(
        steps in prop::collection::vec(step(), 0..40),
    ) {
        let (mut record, mut boot) = (blank(), 1);
        let mut hosts: [Option<Host>; 3] = [None, None, None];
        for (session, (step, n)) in (0..).zip(steps) {
            let plain = n == 0;
            let mapping = hosts[n].as_ref().map(|host| host.writer.mapping).unwrap_or_default();
            let mut came = false;
            match (step, &mut hosts[n]) {
                (Step::Map { takeover, migrates }, None) => {
                    let mode = if migrates { Migration } else { ReadWrite };
                    let writer = Writer { plain, ..writer(n as u8, session, mode) };
                    let reason = match (plain, takeover) {
                        (true, _) => Plain { returning: !takeover },
                        (false, true) => Stated(Map),
                        (false, false) => Stated(MapIfFree),
                    };
                    came = admit(&mut record, &writer, reason).is_ok();
                    let robs = |host: &Host| !host.attached && !host.overtaken && !host.revoked;
                    prop_assert!(!came || takeover || !hosts.iter().flatten().any(robs));
                    hosts[n] = came.then_some(Host { writer, attached: true, overtaken: false, revoked: false });
                }
                (Step::Reopen, Some(host)) => {
                    record.observe(&observation(boot, Some(0)));
                    let reason = if plain { RETURNING } else { Stated(Resume) };
                    host.attached = admit(&mut record, &host.writer, reason).is_ok();
                    prop_assert!(!(host.attached && host.overtaken));
                    prop_assert!(host.attached || host.overtaken || host.revoked);
                    host.revoked &= !host.attached;
                }
                (Step::CutOff | Step::Revoke, Some(host)) => {
                    if std::mem::take(&mut host.attached) {
                        record.detach(&mapping, Some(0));
                    }
                    if let Step::Revoke = step {
                        record.end_claims(|old| old.mapping == mapping);
                        host.revoked = true;
                    }
                }
                (Step::Unmap, host @ Some(_)) => {
                    record.forget(&mapping);
                    *host = None;
                }
                (Step::Release, _) => came = record.release().is_ok(),
                (Step::Reboot, _) => {
                    boot += 1;
                    record = reboot(&record, boot);
                    hosts.iter_mut().flatten().for_each(|host| host.attached = false);
                }
                (Step::Map { .. }, Some(_)) | (_, None) => {}
            }
            for host in hosts.iter_mut().flatten() {
                host.overtaken |= came && !host.attached;
            }
            let attached: Vec<_> = hosts.iter().flatten().filter(|host| host.attached).collect();
            let migrates = attached.iter().any(|host| host.writer.mode == Migration);
            prop_assert!(attached.len() <= 1 + usize::from(migrates));
        }
    }
}
