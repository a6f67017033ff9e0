use super::*;

fn key(suite: Suite) -> PrivateKey {
    PrivateKey::from_bytes(suite, [9; 32])
}

#[test]
fn a_key_file_survives_any_wrapping() {
    let public = key(Suite::L3MlKem768).public_key();
    let flat: Vec<char> = public.to_file().replace('\n', " ").chars().collect();
    for width in [40, 64, 72, 998] {
        let lines: Vec<String> = flat.chunks(width).map(String::from_iter).collect();
        let mailed = format!("\u{feff}{}\r\n", lines.join("\r\n"));
        assert_eq!(mailed.parse(), Ok(public.clone()));
        let header = PublicKey::parse_header(&mailed[..256]);
        assert_eq!(header, Some((public.suite(), public.fingerprint())));
    }
    assert_eq!(public.to_inline().parse(), Ok(public));
}

#[test]
fn mistaken_keys_are_named_as_such() {
    let private = key(Suite::L2MlKem1024);
    let public = private.public_key();
    assert_eq!(public.to_inline().parse::<PrivateKey>(), Err(KeyError::PublicNotPrivate));
    assert_eq!(public.to_file().parse::<PrivateKey>(), Err(KeyError::PublicNotPrivate));
    assert_eq!(private.expose_text().parse::<PublicKey>(), Err(KeyError::PrivateNotPublic));
    assert_eq!("l4:AAAA".parse::<PrivateKey>(), Err(KeyError::UnknownSuite));
    assert_eq!("AAA".parse::<PrivateKey>(), Err(KeyError::NotBase64));
    assert_eq!("".parse::<PresharedKey>(), Err(KeyError::WrongLength { expected: 32, found: 0 }));
    let later = public.to_file().replace(" v1 ", " v2 ");
    assert_eq!(later.parse::<PublicKey>(), Err(KeyError::UnknownVersion));
}

#[test]
fn an_altered_or_malformed_key_is_refused() {
    let public = key(Suite::L3MlKem768).public_key();
    let other = PrivateKey::from_bytes(Suite::L3MlKem768, [1; 32]).public_key();
    let swapped = other
        .to_file()
        .replace(&other.fingerprint().to_string(), &public.fingerprint().to_string());
    assert_eq!(swapped.parse::<PublicKey>(), Err(KeyError::Altered));
    let lying =
        PeerKey::on_demand(public.suite(), public.fingerprint(), move || Some(other.clone()));
    assert_eq!(lying.load(), None);

    let mut bytes = public.as_bytes().to_vec();
    bytes[32..35].fill(0xff);
    assert_eq!(PublicKey::from_bytes(Suite::L3MlKem768, &bytes), Err(KeyError::Malformed));
}

#[test]
fn debug_output_holds_no_secret() {
    let private = key(Suite::L1MlKem768);
    let preshared = PresharedKey::from_bytes([9; 32]);
    let shown = format!("{private:?} {preshared:?} {:?}", private.expose_text());
    assert_eq!(shown, "PrivateKey(l1-mlkem768, ..) PresharedKey(..) SecretText(..)");
}
