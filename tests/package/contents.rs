//! The package files themselves.

use std::fs;

use crate::container::{self, Packages, project_file};
use crate::support::{command, require, run, run_ok};

#[test]
fn both_hold_every_part() {
    if !require(&["dpkg", "rpm"]) {
        return;
    }
    let packages = Packages::build(1);
    let deb =
        run_ok(command(&[], "dpkg").arg("--contents").arg(&packages.deb)).replace("/\n", "\n");
    let rpm = run_ok(
        command(&[], "rpm")
            .args(["--query", "--list", "--package"])
            .arg(&packages.rpm),
    );
    for part in [
        "/usr/bin/dnsgate",
        "/etc/dnsgate/dnsgate.toml",
        "/etc/dnsgate/dnsgate.d",
        "/etc/logrotate.d/dnsgate",
        "/usr/lib/systemd/system/dnsgate.service",
        "/usr/share/man/man1/dnsgate.1.gz",
        "/usr/share/man/man1/dnsgate-run.1.gz",
        "/usr/share/bash-completion/completions/dnsgate",
        "/_dnsgate",
        "/dnsgate.fish",
        "/usr/share/dnsgate/monitoring/alerts.yml",
        "/usr/share/dnsgate/monitoring/dashboard.json",
        "/usr/share/doc/dnsgate/alerts.md",
        "/usr/share/doc/dnsgate/configuration.md",
    ] {
        assert!(
            [&deb, &rpm]
                .iter()
                .all(|listing| listing.contains(&format!("{part}\n"))),
            "{part}:\n{deb}\n{rpm}"
        );
    }
}

#[test]
fn lintian_finds_no_error() {
    if require(&["lintian"]) {
        run_ok(
            command(&[], "lintian")
                .args(["--fail-on", "error"])
                .arg(Packages::build(1).deb),
        );
    }
}

#[test]
fn rpmlint_finds_no_error_in_a_signed_rpm() {
    if !require(&["rpmlint", "rpm", "gpg", "gpg-agent"]) {
        return;
    }
    // The key and the rpm database that trusts it live in a scratch home.
    let script = r#"
        export HOME=$PWD GNUPGHOME=$PWD/gnupg
        mkdir -m 700 gnupg
        trap 'gpgconf --kill all' EXIT
        echo "%_dbpath $PWD/rpmdb" >.rpmmacros
        gpg --batch --quiet --passphrase '' --quick-generate-key test@packages.invalid rsa2048 sign
        gpg --armor --export >key.asc
        rpm --import key.asc
        "$0" --fast --formats rpm --binary "$1" --sign test@packages.invalid --output dist
        rpm --checksig dist/*.rpm
        rpmlint dist/*.rpm"#;
    let scratch = tempfile::tempdir().unwrap();
    let mut lint = command(&[], "sh");
    lint.args(["-ec", script])
        .arg(project_file("packaging/build"))
        .arg(env!("CARGO_BIN_EXE_dnsgate"));
    let report = run_ok(lint.current_dir(scratch.path()));
    assert!(
        report.contains("signatures OK")
            && report.contains("1 packages and 0 specfiles checked; 0 errors"),
        "{report}"
    );
}

/// As an image builder does it: the scripts run in a root where systemd is installed but not running.
#[test]
fn the_rpm_installs_into_a_scratch_root() {
    if !container::available() || !require(&["rpm", "unshare"]) {
        return;
    }
    let script = r#"
        mount -t tmpfs scratch "$PWD" && cd "$PWD"
        mkdir upper work root
        mount -t overlay scratch -o "lowerdir=$0,upperdir=upper,workdir=work" root
        mount -t proc proc root/proc
        rpm --root "$PWD/root" --install --nodeps "$1"
        chroot root sh -ec 'id -un dnsgate; systemctl is-enabled dnsgate; dnsgate check'
        rpm --root "$PWD/root" --verify --nodeps dnsgate
        rpm --root "$PWD/root" --erase dnsgate
        find root/etc root/usr -name '*dnsgate*'"#;
    let scratch = tempfile::tempdir().unwrap();
    let mut install = command(&[], "unshare");
    install
        .args(["--mount", "--net", "sh", "-ec", script])
        .args([container::image(), Packages::build(1).rpm]);
    let finished = run(install.current_dir(scratch.path()));
    assert!(
        finished.success() && !finished.stderr.contains("scriptlet"),
        "{finished}"
    );
    assert_eq!(
        finished.stdout,
        "dnsgate\nenabled\n/etc/dnsgate/dnsgate.toml is valid\n  zone consul: 127.0.0.1:8600\n"
    );
}

#[test]
fn the_build_refuses_a_binary_that_needs_a_newer_glibc() {
    if !require(&["cc"]) {
        return;
    }
    // A library of our own stands in for the newer glibc, which this machine may not have.
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("new.c"),
        "int novelty(void) { return 0; }",
    )
    .unwrap();
    fs::write(folder.path().join("new.map"), "GLIBC_2.35 { novelty; };").unwrap();
    fs::write(
        folder.path().join("main.c"),
        "int novelty(void); int main(void) { return novelty(); }",
    )
    .unwrap();
    let compile = "cc -shared -fPIC -Wl,--version-script=new.map -o libnew.so new.c && cc -o main main.c ./libnew.so";
    run_ok(
        command(&[], "sh")
            .current_dir(folder.path())
            .args(["-c", compile]),
    );

    let mut build = command(&[], project_file("packaging/build"));
    let finished = run(build
        .current_dir(folder.path())
        .args(["--binary", "main", "--output", "dist"]));
    assert!(
        !finished.success() && finished.stderr.contains("glibc 2.35 (for novelty)"),
        "{finished}"
    );
    assert!(!folder.path().join("dist").exists());
}

#[test]
fn a_program_linked_against_the_stubs_needs_no_newer_glibc() {
    if !require(&["cc", "objdump"]) {
        return;
    }
    // hypot has a second version from glibc 2.35. Rust's library refers weakly to newer functions, as this does.
    let source = r#"
        #include <math.h>
        #include <stdio.h>
        extern unsigned arc4random(void) __attribute__((weak));
        int main(int count, char **words) { if (arc4random) arc4random(); printf("%g\n", hypot(count + 2, 4)); }"#;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("main.c"), source).unwrap();
    let script =
        r#""$0" 2.34 stubs && cc -fPIC -L stubs -o main main.c -lm && ./main && objdump -p main"#;
    let mut link = command(&[], "sh");
    let output = run_ok(
        link.args(["-c", script])
            .arg(project_file("packaging/glibc-stubs"))
            .current_dir(&folder),
    );
    let minor_versions = output
        .split("GLIBC_2.")
        .skip(1)
        .map(|rest| rest.split(['.', '\n']).next().unwrap());
    assert_eq!(
        minor_versions
            .map(|minor| minor.parse::<u32>().unwrap())
            .max(),
        Some(34),
        "{output}"
    );
    assert!(output.starts_with("5\n"), "{output}");
}

#[test]
fn the_same_sources_give_the_same_bytes() {
    if !require(&["rpm"]) {
        return;
    }
    // A small program stands in for the gateway, whose size would only slow the compression.
    let source = r#"
        #include <stdio.h>
        #include <stdlib.h>
        int main(int count, char **words) {
            if (count > 3 && words[2][0] == 'm') {
                setenv("MAN", words[3], 1);
                return system("mkdir -p \"$MAN\" && echo manual >\"$MAN/dnsgate.1\"");
            }
            puts("dnsgate 1.2.3");
        }"#;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("main.c"), source).unwrap();
    let script = r#"cc -o main main.c
        export SOURCE_DATE_EPOCH=1700000000
        "$0" --binary main --output first
        umask 077
        TZ=Asia/Tokyo "$0" --binary main --output second
        diff --recursive first second"#;
    let mut build = command(&[], "sh");
    let written = run_ok(
        build
            .args(["-ec", script])
            .arg(project_file("packaging/build"))
            .current_dir(&folder),
    );
    assert_eq!(written.lines().count(), 6, "{written}");
}
