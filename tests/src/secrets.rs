//! Probes for leaks of secrets.

use std::arch::asm;
use std::hint::black_box;
use std::mem::MaybeUninit;

const MAKE_UNDEFINED: usize = 0x4d43_0001;
const MAKE_DEFINED: usize = 0x4d43_0002;
const GET_VALIDITY: usize = 0x4d43_0008;

/// Under valgrind, makes it an error for these bytes to steer a branch or an address.
pub fn conceal(bytes: &mut [u8]) {
    ask_valgrind([MAKE_UNDEFINED, bytes.as_mut_ptr() as usize, bytes.len(), 0, 0, 0]);
}

/// Returns a copy that may be compared. Under valgrind, first checks that the bytes do derive from
/// concealed ones, so that a check that tracks nothing cannot pass.
pub fn reveal(bytes: &[u8]) -> Vec<u8> {
    let (mut copy, mut unknown) = (bytes.to_vec(), vec![0u8; bytes.len()]);
    let (address, length) = (copy.as_mut_ptr() as usize, copy.len());
    if ask_valgrind([GET_VALIDITY, address, unknown.as_mut_ptr() as usize, length, 0, 0]) != 0 {
        assert!(unknown.iter().any(|&bits| bits != 0), "valgrind lost track of the secret");
    }
    ask_valgrind([MAKE_DEFINED, address, length, 0, 0, 0]);
    copy
}

/// A client request. It returns 0 on a real CPU.
#[cfg(target_arch = "x86_64")]
fn ask_valgrind(request: [usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two full turns, so a real CPU changes only its flags.
    // Valgrind writes to no memory but the buffer that `reveal` sizes for it.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(),
            inout("rdx") answer,
        );
    }
    answer
}

#[cfg(not(target_arch = "x86_64"))]
fn ask_valgrind(_: [usize; 6]) -> usize {
    0
}

const PROBED: usize = 320 << 10;
const PAINT: u8 = 0xa5;

/// Checks that the deepest stack that `work` touches is the end of a wipe of `wiped` bytes.
#[track_caller]
pub fn assert_wipes_its_stack(wiped: usize, work: impl Fn()) {
    /// The wipe's own call of `memset` goes a little deeper than its zeros.
    const SLACK: usize = 256;
    // Dropping the results uses the top of the stack again.
    let reused = wiped / 8;
    // The first call does set-up, and has the dynamic linker resolve symbols.
    work();
    let mut stack = vec![PAINT; PROBED];
    swap_with_dead_stack(&mut stack);
    black_box(&work as &dyn Fn())();
    swap_with_dead_stack(&mut stack);

    // Lone zeros in the paint are the compiler's probes for the guard page.
    let is_data = |byte: &u8| ![0, PAINT].contains(byte);
    let deepest_data = stack.iter().position(is_data).unwrap_or(PROBED);
    let zeros = stack.windows(SLACK).position(|run| run == [0; SLACK]).expect("a wipe");
    assert!(deepest_data + SLACK >= zeros, "data lies {} bytes deep", PROBED - deepest_data);
    assert!(
        stack[zeros..][..wiped - reused].iter().all(|&byte| byte == 0),
        "no wipe reaches {} bytes deep",
        PROBED - zeros
    );
}

#[inline(never)]
fn swap_with_dead_stack(bytes: &mut [u8]) {
    let mut stack = MaybeUninit::<[u8; PROBED]>::uninit();
    // SAFETY: to the compiler, the empty assembly may have initialised the array.
    let stack = unsafe {
        asm!("/* {} */", in(reg) stack.as_mut_ptr());
        stack.assume_init_mut()
    };
    black_box(stack).swap_with_slice(bytes);
}
