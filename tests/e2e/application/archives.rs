//! `apply --to` on wheels and images, read back by pip, umoci and skopeo.

use super::*;

pub fn tests() -> Vec<Trial> {
    tests![pip_installs_a_wheel, a_layout_gets_a_layer_for_what_a_container_sees, image_archives_stay_what_they_are]
}

fn make(kind: &str, output: &str) {
    cmd!["python3", test_file("programs/application/pack.py"), kind, output].succeeds();
}

fn pip_installs_a_wheel() {
    const WHEEL: &str = "app-1.0-py3-none-any.whl";
    build_and_tune();
    make("wheel", WHEEL);
    hotfold!["apply", "fast", "--to", WHEEL].succeeds();
    make("check-record", WHEEL);
    cmd!["python3", "-m", "pip", "install", "-q", "--isolated", "--no-index", "--no-compile", "-t", "site", WHEEL]
        .succeeds();
    assert_eq!(cmd![scratch("site/app/bin/launcher"), "0"].succeeds().stdout, all("tuned"));
    assert!(hotfold!["apply", "fast", "--to", WHEEL].succeeds().complains_of("tuned already"));

    make("hostile-wheel", "hostile.whl");
    hotfold!["apply", "fast", "--to", "hostile.whl", "-o", "out"].fails_with("outside");
    hotfold!["apply", "fast", "--to", write("cut.whl", &read(scratch(WHEEL))[..999]), "-o", "out"].fails_with("zip");
    hotfold!["apply", "fast", "--to", HELPER, "-o", "out"].fails_with("neither");
    assert!(!scratch("out").exists());
}

/// Unpacks the image that skopeo knows by this name, and checks what `pack.py` says of its layers.
#[track_caller]
fn assert_is_tuned(image: &str) {
    cmd!["sh", "-c", "rm -rf plain unpacked; mkdir plain"].succeeds();
    // Older versions of umoci read no zstd.
    cmd!["skopeo", "--insecure-policy", "copy", "-q", "--dest-decompress", image, "dir:plain/dir"].succeeds();
    cmd!["skopeo", "--insecure-policy", "copy", "-q", "dir:plain/dir", "oci:plain/oci:v1"].succeeds();
    cmd!["umoci", "unpack", "--rootless", "--image", "plain/oci:v1", "unpacked"].succeeds();
    let root = scratch("unpacked/rootfs");
    assert_eq!(cmd![root.join("opt/app/bin/launcher"), "0"].succeeds().stdout, all("tuned"));
    assert_eq!(cmd![root.join("real/helper"), "0"].succeeds().stdout, "tuned\n");
    assert_eq!(cmd![root.join("link-to-overwritten"), "0"].succeeds().stdout, "tuned\n");
    assert!(read(root.join("overwritten")) == b"newer" && root.join("alias").is_symlink());
    assert!(
        !root.join("deleted").exists() && !root.join("opaque/helper").exists() && root.join("opaque/kept").exists()
    );
    let facts = cmd!["stat", "-c", "%a %h", root.join("opt/app/libexec/helper"), root.join("opt")].succeeds().stdout;
    assert!(facts.starts_with("751 2\n750 "), "{facts}");
    cmd!["getfattr", "-n", "user.note", root.join("opt/app/libexec/helper")].succeeds();
    let config = cmd!["skopeo", "inspect", "--config", "--raw", image].succeeds().stdout;
    assert!(config.contains("Healthcheck") && config.contains("hotfold apply"), "{config}");
}

fn a_layout_gets_a_layer_for_what_a_container_sees() {
    build_and_tune();
    make("layout", "image");
    let before = snapshot(&scratch("image"));
    hotfold!["apply", "fast", "--to", "image", "-o", "copy"].succeeds();
    assert!(snapshot(&scratch("image")) == before);
    assert_is_tuned("oci:copy:v1");
    hotfold!["apply", "fast", "--to", "image"].succeeds();
    assert!(hotfold!["apply", "fast", "--to", "image"].succeeds().complains_of("tuned already"));
    cmd!["diff", "-r", "image", "copy"].succeeds();

    make("hostile-layout", "hostile");
    hotfold!["apply", "fast", "--to", "hostile"].fails_with("outside");
    make("layout", "linked");
    cmd!["sh", "-ec", "mv linked/blobs elsewhere; ln -s ../elsewhere linked/blobs"].succeeds();
    let before = snapshot(&scratch("elsewhere"));
    hotfold!["apply", "fast", "--to", "linked"].fails_with("symbolic link");
    assert!(snapshot(&scratch("elsewhere")) == before);
}

fn image_archives_stay_what_they_are() {
    build_and_tune();
    make("old-docker", "old.tar");
    cmd!["gzip", "old.tar"].succeeds();
    hotfold!["apply", "fast", "--to", "old.tar.gz", "-o", "out.tar.gz"].succeeds();
    cmd!["gunzip", "out.tar.gz"].succeeds();
    assert_is_tuned("docker-archive:out.tar");

    make("new-docker", "new.tar");
    hotfold!["apply", "fast", "--to", write("cut.tar", &read(scratch("new.tar"))[..30000])].fails_with("cut short");
    assert!(hotfold!["apply", "fast", "--to", "new.tar"].succeeds().complains_of("attestations"));
    assert_is_tuned("docker-archive:new.tar");
    assert_is_tuned("oci-archive:new.tar:v1");
}
