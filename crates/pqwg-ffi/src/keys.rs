//! Keys as C has them: 32 bytes by value, or text.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null;
use std::str::FromStr;

use pqwg_core::{KeyError, PresharedKey, PrivateKey, Suite};
use zeroize::{Zeroize, Zeroizing};

use crate::contain;
use crate::log::log;

const HEX_LEN: usize = 64;
const UNPADDED_BASE64_LEN: usize = 43;

#[repr(C)]
struct Key([u8; 32]);

#[unsafe(no_mangle)]
extern "C" fn x25519_secret_key() -> Key {
    with_stack_wiped(|| {
        let mut key = Key([0; 32]);
        if let Err(error) = getrandom::fill(&mut key.0) {
            log(format_args!("x25519_secret_key: the system gave no random bytes: {error}"));
            std::process::abort();
        }
        key
    })
}

#[unsafe(no_mangle)]
extern "C" fn x25519_public_key(mut private_key: Key) -> Key {
    let public = PrivateKey::from_ref(Suite::WireGuard, &private_key.0).public_key();
    private_key.0.zeroize();
    // In this suite, the fingerprint is the key.
    Key(*public.fingerprint().as_bytes())
}

/// # Safety
/// `private_key` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn pqwg_public_key(private_key: *const c_char) -> *const c_char {
    // SAFETY: as the caller promises.
    let private_key = unsafe { text_at(private_key) };
    let derive = || match parse::<PrivateKey>(private_key, "the private key") {
        Ok(key) => to_c_string(key.public_key().to_inline().as_bytes()),
        Err(why) => {
            log(format_args!("pqwg_public_key: {why}"));
            null()
        }
    };
    contain(|| with_stack_wiped(derive)).unwrap_or(null())
}

#[unsafe(no_mangle)]
extern "C" fn x25519_key_to_base64(mut key: Key) -> *const c_char {
    let text = with_stack_wiped(|| PresharedKey::from_ref(&key.0).expose_text());
    key.0.zeroize();
    to_c_string(text.as_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn x25519_key_to_hex(mut key: Key) -> *const c_char {
    let mut text = Zeroizing::new([0; HEX_LEN]);
    let text = base16ct::lower::encode(&key.0, &mut *text).map_or(null(), to_c_string);
    key.0.zeroize();
    text
}

/// # Safety
/// `text` must be null, or come unchanged from `to_c_string` and not be used again.
#[unsafe(no_mangle)]
unsafe extern "C" fn x25519_key_to_str_free(text: *const c_char) {
    if !text.is_null() {
        // SAFETY: as the caller promises.
        unsafe { CString::from_raw(text.cast_mut()) }.into_bytes_with_nul().zeroize();
    }
}

/// # Safety
/// `text` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn check_base64_encoded_x25519_key(text: *const c_char) -> c_int {
    // SAFETY: as the caller promises.
    let text = unsafe { text_at(text) }.filter(|text| text.count_bytes() != HEX_LEN);
    // A preshared key is any 32 bytes, and compares in constant time.
    let zero = PresharedKey::from_ref(&[0; 32]);
    let check = || parse::<PresharedKey>(text, "the key").is_ok_and(|key| key != zero);
    contain(|| with_stack_wiped(check)).unwrap_or(false).into()
}

/// # Safety
/// `text` must be null, or a C string that lives for `'a`.
pub unsafe fn text_at<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: as the caller promises.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// Reads our text forms, and BoringTun's other two: hex, and base64 without its padding. The error
/// names the key as `what`, and holds no part of it.
pub fn parse<K: FromStr<Err = KeyError>>(text: Option<&CStr>, what: &str) -> Result<K, String> {
    let text = text.ok_or_else(|| format!("{what} is NULL"))?;
    let text = text.to_str().map_err(|_| format!("{what} is not text"))?;
    let mut bytes = Zeroizing::new([0; 32]);
    let key = if text.len() == HEX_LEN && base16ct::mixed::decode(text, &mut *bytes).is_ok() {
        PresharedKey::from_ref(&bytes).expose_text().parse()
    } else if text.len() == UNPADDED_BASE64_LEN {
        Zeroizing::new([text, "="].concat()).parse()
    } else {
        text.parse()
    };
    key.map_err(|error| format!("{what} is refused: {error}"))
}

/// Overwrites the copies of a key that `work` leaves on the stack.
pub fn with_stack_wiped<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn below<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = below(work);
    zeroize::zeroize_stack::<{ 32 << 10 }>();
    result
}

fn to_c_string(text: &[u8]) -> *const c_char {
    // Sized once, since growing would leave an unwiped copy.
    let text = [text, &[0]].concat();
    CString::from_vec_with_nul(text).map_or(null(), |text| text.into_raw().cast_const())
}
