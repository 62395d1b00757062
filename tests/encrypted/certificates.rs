//! Checking the certificate and key, and replacing them while the gateway runs.

use std::fs;
use std::io::Write;

use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::*;

#[test]
fn check_accepts_files_as_people_save_them_and_names_each_fault() {
    if !require(&["openssl"]) {
        return;
    }
    let gateway = Gateway::new(&config(Loopback::reserve().port(Backend::PORT), ""));
    let (cert_file, key_file) = (certificate(&gateway), gateway.dir().join("key.pem"));
    let fresh = |key_kind| {
        certify(gateway.dir(), key_kind);
        [&cert_file, &key_file].map(|path| fs::read_to_string(path).unwrap())
    };
    let [_, other_key] = fresh(ECDSA);
    let [weak_cert, weak_key] = fresh(&["-newkey", "rsa:1024"]);
    let [cert, key] = fresh(&["-newkey", "ed25519"]);
    let locked_key = run_ok(
        command(&[], "openssl")
            .args(["pkey", "-aes128", "-passout", "pass:x", "-in"])
            .arg(&key_file),
    );
    let check = |cert: &[u8], key: &[u8]| {
        fs::write(&cert_file, cert).unwrap();
        fs::write(&key_file, key).unwrap();
        gateway.cli(&["check"])
    };

    let from_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for (cert, key) in [
        (from_windows(&cert), from_windows(&key)),
        (format!("{key}{cert}"), format!("{cert}{key}")),
    ] {
        let checked = check(cert.as_bytes(), key.as_bytes());
        assert!(checked.success(), "{checked}");
    }
    let der = CertificateDer::from_pem_slice(cert.as_bytes()).unwrap();
    for (cert, key, setting, cause) in [
        (
            key.as_bytes(),
            key.as_str(),
            "cert_file",
            "holds no certificate",
        ),
        (&cert.as_bytes()[..100], &key, "cert_file", "damaged"),
        (&der, &key, "cert_file", "convert DER"),
        (cert.as_bytes(), &cert, "key_file", "holds no private key"),
        (cert.as_bytes(), &key[..60], "key_file", "damaged"),
        (cert.as_bytes(), &locked_key, "key_file", "passphrase"),
        (cert.as_bytes(), &other_key, "key_file", "is not the key of"),
        (weak_cert.as_bytes(), &weak_key, "key_file", "2048"),
    ] {
        let checked = check(cert, key.as_bytes());
        assert!(
            !checked.success()
                && checked.stderr.contains(setting)
                && checked.stderr.contains(cause),
            "{cause}: {checked}"
        );
    }
    fs::remove_file(&cert_file).unwrap();
    let checked = gateway.cli(&["check"]);
    assert!(
        !checked.success() && checked.stderr.contains("cert.pem"),
        "{checked}"
    );
}

#[test]
fn a_reload_brings_a_new_certificate_and_a_bad_one_changes_nothing() {
    if !require(&["openssl", "kdig"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = start(backend.addr, "[limits]\ntcp_idle_timeout = \"2m\"");
    let mut old = Tls::open(&gateway);
    old.assert_resolves();
    let old_key = fs::read(gateway.dir().join("key.pem")).unwrap();
    let assert_both_serve = || {
        for mode in ["+tls", "+https"] {
            assert_eq!(
                kdig(&gateway, mode, &["+short", WEB]).trim(),
                address_of(WEB).to_string(),
                "{mode}"
            );
        }
    };

    certify(gateway.dir(), &["-newkey", "rsa:2048"]);
    let unverified = Tls::open(&gateway).0.write_all(b"x").unwrap_err();
    assert!(
        unverified.to_string().contains("certificate"),
        "{unverified}"
    );
    run_ok(&mut gateway.command(&["reload"]));
    assert_both_serve();
    old.assert_resolves();

    fs::write(gateway.dir().join("key.pem"), old_key).unwrap();
    let reload = gateway.cli(&["reload"]);
    assert!(
        !reload.success() && reload.stderr.contains("is not the key of"),
        "{reload}"
    );
    assert_both_serve();
}

#[test]
fn plain_dns_starts_without_the_certificate_and_each_new_one_is_taken_up() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = Gateway::start(&config(backend.addr, ""));
    gateway.udp().assert_resolves(WEB);
    assert!(
        gateway
            .cli(&["status"])
            .stdout
            .contains("encrypted.cert_file")
    );
    for count in 1..=2 {
        certify(gateway.dir(), ECDSA);
        wait_until("the certificate to be taken up", || {
            gateway.log().matches("took up").count() == count
        });
        wait_until("the fault to be gone", || {
            gateway.status()["credentials_error"].is_null()
        });
        Tls::open(&gateway).assert_resolves();
    }
}
