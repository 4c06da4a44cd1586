//! `apply`, `revert` and `status` on a live file system.

use std::os::unix::fs::symlink;

use super::*;

pub fn tests() -> Vec<Trial> {
    tests![
        all_but_the_content_is_kept,
        a_kill_at_any_call_does_no_harm,
        a_full_disk_does_no_harm,
        an_upgrade_is_never_overwritten,
        tuning_again_keeps_the_way_back,
        a_directory_is_searched_and_never_left,
        a_hostile_bundle_replaces_nothing,
    ]
}

fn launcher_says() -> String {
    cmd![scratch(LAUNCHER), "0"].succeeds().stdout
}

fn all_but_the_content_is_kept() {
    build_and_tune();
    fs::hard_link(scratch(HELPER), scratch("app/far/away/link")).unwrap();
    cmd!["setfattr", "-n", "user.note", "-v", "kept", HELPER, BUSY_FILES[0]].succeeds();
    if is_root() {
        cmd!["chown", "12:34", HELPER, BUSY_FILES[1]].succeeds();
        cmd!["sh", "-c", "chmod 2755 $0 && /usr/sbin/setcap cap_net_raw+p $0", BUSY_FILES[1]].succeeds();
    }
    cmd!["chmod", "551", HELPER].succeeds();
    let attributes = || cmd!["getfattr", "-d", "-m", "-"].args(BUSY_FILES).succeeds().stdout;
    let describe = || cmd!["stat", "-c", "%n %u %g %a %h %y"].args(BUSY_FILES).succeeds().stdout + &attributes();
    let (before, described) = (snapshot(&scratch("app")), describe());

    for flags in [&[][..], &["--no-backup"]] {
        hotfold!["apply", "fast"].args(flags).succeeds();
        assert!(hotfold!["apply", "fast"].succeeds().complains_of("tuned already"));
        assert!(launcher_says() == all("tuned") && status_of(&status("fast"), HELPER)["state"] == "applied");
        assert_eq!(describe(), described);
        let applied = snapshot(&scratch("app"));
        assert_eq!(applied[&scratch(HELPER)], applied[&scratch("app/far/away/link")]);
        // A set-gid file gets no backup.
        assert_eq!(applied.len() - before.len(), if flags.is_empty() { 4 - usize::from(is_root()) } else { 0 });

        hotfold!["revert", "fast"].succeeds();
        let reverted = snapshot(&scratch("app"));
        assert_eq!(describe(), described);
        assert!(reverted.iter().map(|it| (it.0, it.1.checksum)).eq(before.iter().map(|it| (it.0, it.1.checksum))));
        assert!(!flags.is_empty() || reverted[&scratch(HELPER)] == before[&scratch(HELPER)]);
    }
}

fn a_kill_at_any_call_does_no_harm() {
    build_in("app");
    tune("fast", &[HELPER, "40"]);
    let names = [HELPER, "app/a/link", "app/b/link"];
    names[1..].iter().for_each(|name| fs::hard_link(scratch(HELPER), scratch(name)).unwrap());
    let versions = [read(scratch(HELPER)), read(tuned_file("fast", HELPER))];
    let count = snapshot(&scratch("app")).len();
    let assert_all_are = |version: usize| {
        let files = snapshot(&scratch("app"));
        assert!(names.iter().all(|name| read(scratch(name)) == versions[version] && files[&scratch(name)].links == 3));
        assert!(version == 1 || files.len() == count, "{files:#?}");
    };
    let mut kills = 0;
    for (step, flags) in [("apply", ""), ("revert", ""), ("revert", "--no-backup")] {
        for calls in ["/^rename", "/^link", "/^unlink", "write", "fsync"] {
            for (nth, remedy) in (1..).flat_map(|nth| [(nth, "revert"), (nth, "apply")]) {
                if step == "revert" {
                    hotfold!["apply", "fast"].args(flags.split_terminator(' ')).succeeds();
                }
                let injection = format!("inject={calls}:signal=KILL:when={nth}");
                let survived = cmd!["strace", "-qqo/dev/null", "-e", injection, HOTFOLD, "-q", step, "fast"].run();
                assert!(names.iter().all(|name| versions.contains(&read(scratch(name)))));
                hotfold![remedy, "fast"].succeeds();
                assert_all_are(usize::from(remedy == "apply"));
                hotfold!["revert", "fast"].succeeds();
                assert_all_are(0);
                if survived.status.success() {
                    break;
                }
                kills += 1;
                assert!(nth < 30, "{survived}");
            }
        }
    }
    assert!(kills > 40, "{kills}");
}

fn a_full_disk_does_no_harm() {
    require_root();
    build_and_tune();
    let script = r#"
        mkdir disk; mount -t tmpfs -o size=1m tmpfs disk; cp -a app disk/
        head -c 30000 /dev/zero >disk/spare; cat /dev/zero >disk/filler || true; rm disk/spare
        if $0 apply fast --to disk; then exit 9; fi
        diff -r app disk/app
        rm disk/filler; $0 apply fast --to disk; cat /dev/zero >disk/filler || true
        disk/app/bin/launcher 0; $0 revert fast --to disk; diff -r app disk/app"#;
    let outcome = cmd!["unshare", "-m", "sh", "-ec", script, HOTFOLD].succeeds();
    assert!(outcome.stdout == all("tuned") && outcome.complains_of("free some space"), "{outcome}");
}

fn upgrade(path: &str) -> Vec<u8> {
    let newer = [read(scratch(path)), b"newer".into()].concat();
    fs::rename(write("upgrade", &newer), scratch(path)).unwrap();
    newer
}

fn an_upgrade_is_never_overwritten() {
    build_and_tune();
    let (count, early) = (snapshot(&scratch("app")).len(), upgrade(BUSY_FILES[0]));
    hotfold!["apply", "fast"].fails_with("libwork.so has changed");
    let states = || BUSY_FILES.map(|path| status_of(&status("fast"), path)["state"].as_str().unwrap().to_owned());
    assert_eq!(states(), ["changed", "applied", "applied", "applied"]);
    let late = upgrade(BUSY_FILES[1]);
    fs::remove_file(scratch(BUSY_FILES[2])).unwrap();
    hotfold!["apply", "fast", "--to", "app"].succeeds();
    assert!(hotfold!["revert", "fast"].succeeds().complains_of("a/plugin.so has changed"));
    assert_eq!(states(), ["changed", "changed", "changed", "original"]);
    assert!([early, late] == [0, 1].map(|index| read(scratch(BUSY_FILES[index]))));
    assert_eq!(snapshot(&scratch("app")).len(), count - 1);
}

fn tuning_again_keeps_the_way_back() {
    build_in("app");
    let checksums = || snapshot(&scratch("app")).into_iter().map(|it| (it.0, it.1.checksum)).collect::<Vec<_>>();
    let before = checksums();
    for (second, flags) in [("fast", &["--no-backup"][..]), ("other", &[])] {
        tune("fast", &[LAUNCHER, WORK]);
        hotfold!["apply", "fast"].args(flags).succeeds();
        let first = read(scratch(HELPER));
        // It uses only one of the files that are installed.
        tune(second, &[HELPER, "61"]);
        hotfold!["apply", second].succeeds();
        assert!(read(scratch(HELPER)) == read(tuned_file(second, HELPER)) && read(scratch(HELPER)) != first);
        hotfold!["revert", second].succeeds();
        hotfold!["revert", "fast"].succeeds();
        assert_eq!(checksums(), before);
    }
}

fn a_directory_is_searched_and_never_left() {
    build_and_tune();
    cmd!["sh", "-ec", "mkdir target; cp -a app target/moved; cp -a fast target/; cp $0 target/renamed", HELPER]
        .succeeds();
    symlink(scratch("app"), scratch("target/outside")).unwrap();
    symlink(scratch(HELPER), scratch("target/.renamed.hotfold-staged")).unwrap();
    fs::hard_link(scratch(HELPER), scratch("target/shared")).unwrap();
    let (bundle, original) = (snapshot(&scratch("target/fast")), read(scratch(HELPER)));
    let says = |program: &str| cmd![scratch(program), "0"].succeeds().stdout;

    hotfold!["apply", "fast", "--to", "target", "-o", "copy"].succeeds();
    assert!(says("copy/moved/bin/launcher") == all("tuned") && says("target/renamed") == "stock\n");
    hotfold!["apply", "fast", "--to", "target", "-o", "copy"].fails_with("exists");

    assert!(hotfold!["apply", "target/fast", "--to", "target"].succeeds().complains_of("hard links"));
    assert_eq!(["target/renamed", "target/shared"].map(says), ["tuned\n"; 2]);
    assert!(says("target/moved/bin/launcher") == all("tuned") && launcher_says() == all("stock"));
    assert!(snapshot(&scratch("target/fast")) == bundle && read(scratch(HELPER)) == original);
    hotfold!["revert", "fast", "--to", "target"].succeeds();
    cmd!["diff", "-r", "app", "target/moved"].succeeds();
    assert_eq!(fs::metadata(scratch(HELPER)).unwrap().nlink(), 2);
    hotfold!["apply", "fast", "--to", "app/bin"].fails_with("none of the bundle's originals");
}

fn a_hostile_bundle_replaces_nothing() {
    build_and_tune();
    let (before, manifest) = (snapshot(&scratch("app")), read(scratch("fast/manifest.json")));
    let hash = cmd!["sha256sum", write("victim", "text")].succeeds().stdout[..64].to_owned();
    let victim = serde_json::json!({ "size": 4, "sha256": hash });
    type Edit<'a> = &'a dyn Fn(&mut Value);
    let edits: [(Edit, &str); 4] = [
        (&|file| file["path"] = format!("/x/..{}", file["path"].as_str().unwrap()).into(), "`..`"),
        (&|file| file["original"]["sha256"] = "../../victim".into(), "hexadecimal"),
        (&|file| file["tuned"]["sha256"] = "0".repeat(64).into(), "damaged"),
        (
            &|file| (file["path"], file["original"]) = (scratch("victim").to_str().into(), victim.clone()),
            "not a program",
        ),
    ];
    for (edit, cause) in edits {
        write("fast/manifest.json", &manifest);
        edit_manifest("fast", |manifest| edit(&mut manifest["files"][3]));
        hotfold!["apply", "fast"].fails_with(cause);
        assert!(snapshot(&scratch("app")) == before && read(scratch("victim")) == b"text");
    }
}
