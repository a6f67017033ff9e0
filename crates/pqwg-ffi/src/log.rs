//! Tells the program why a call failed.

use std::ffi::{CString, c_char};
use std::fmt::Arguments;
use std::sync::OnceLock;

type Log = unsafe extern "C" fn(*const c_char);

static LOG: OnceLock<Log> = OnceLock::new();

/// # Safety
/// `log` must take a C string, on any thread and for the rest of the process's life.
#[unsafe(no_mangle)]
unsafe extern "C" fn set_logging_function(log: Option<Log>) -> bool {
    log.is_some_and(|log| LOG.set(log).is_ok())
}

/// Hold no tunnel's lock: the program's function may call us.
pub fn log(line: Arguments) {
    if let Some(log) = LOG.get()
        && let Ok(line) = CString::new(line.to_string())
    {
        // SAFETY: whoever set the function promised that it takes a C string.
        unsafe { log(line.as_ptr()) }
    }
}
