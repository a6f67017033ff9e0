//! The shortest linear recurrence of the syndromes, without inversions or inner products.
//!
//! Massey's step r finds the discrepancy d of the connection polynomial C, and cancels it with an
//! earlier polynomial B, shifted, whose discrepancy was γ: `C = γC + dB`. That d is coefficient r
//! of the product CS, where S has the syndromes as coefficients. So each polynomial is kept with
//! the coefficients of its product that are still to come, and one vector operation updates both:
//!
//! ```text
//! before step r:   d = (CS)[r]     current = (CS)[r+1] .. (CS)[2t-1],  C[0] .. C[r]
//!                                  earlier = (BS)[r+1] .. (BS)[2t-1],  B[0] .. B[r]
//! ```
//!
//! The left part shrinks as the right part grows, so 2t cells always suffice. B starts as 0, where
//! Massey has x: any recurrence of length r + 1 fits the first r + 1 terms, and this choice keeps
//! the degree of B at r or below.

use std::hint::black_box;

use crate::T;
use crate::cpu::{Cpu, Elements, Select};

const CELLS: usize = 2 * T;

/// The first t + 1 coefficients of a multiple of C, and the length of the recurrence.
pub(crate) fn shortest_recurrence<C: Cpu>(cpu: C, syndromes: &[u16; CELLS]) -> ([u16; T + 1], u32) {
    cpu.run(
        #[inline(always)]
        || run_steps(cpu, syndromes),
    )
}

/// Cell i is lane `i / rows` of row `i % rows`, so that shifting all cells moves only one row's lanes.
#[inline(always)]
fn run_steps<C: Cpu>(cpu: C, syndromes: &[u16; CELLS]) -> ([u16; T + 1], u32) {
    let (mut current, mut earlier) = (cpu.zero_rows(), cpu.zero_rows());
    let (current, earlier) = (current.as_mut(), earlier.as_mut());
    let (rows, lanes) = (current.len(), C::Elements::LANES);

    let mut by_row = [1; CELLS];
    for (cell, &syndrome) in syndromes[1..].iter().enumerate() {
        by_row[cell % rows * lanes + cell / rows] = syndrome;
    }
    for (row, elements) in current.iter_mut().zip(by_row.chunks_exact(lanes)) {
        row.load(elements);
    }

    let (mut discrepancy, mut gamma, mut length) = (syndromes[0], cpu.factor(1), 0);
    for step in 0..CELLS {
        let grows = must_grow(discrepancy, length, step as u32);
        length ^= (length ^ (step as u32 + 1).wrapping_sub(length)) & grows;

        let d = cpu.factor(discrepancy);
        let head = C::Elements::combine(&gamma, current[0], &d, earlier[0]);
        // The next step waits for this, so `black_box` stops the compiler from putting it off.
        discrepancy = black_box(head.first());
        earlier[0] = earlier[0].select(current[0], grows);
        for row in 1..rows {
            current[row - 1] = C::Elements::combine(&gamma, current[row], &d, earlier[row]);
            earlier[row] = earlier[row].select(current[row], grows);
        }
        current[rows - 1] = head.shift_down();
        gamma = gamma.select(d, grows);

        // Standing still while `current` shifts multiplies B by x. The cell of (BS)[2t-1] becomes B[0].
        if let Some(cell) = (CELLS - 2).checked_sub(step) {
            earlier[cell % rows] = earlier[cell % rows].clear(cell / rows);
        }
    }

    for (row, elements) in current.iter().zip(by_row.chunks_exact_mut(lanes)) {
        row.store(elements);
    }
    // The last shift has moved C[0] to where the discrepancy was.
    let mut connection = [discrepancy; T + 1];
    for (cell, coefficient) in connection[1..].iter_mut().enumerate() {
        *coefficient = by_row[cell % rows * lanes + cell / rows];
    }
    (connection, length)
}

/// All ones if `discrepancy != 0 && 2 * length <= step`, else zero.
#[inline(always)]
fn must_grow(discrepancy: u16, length: u32, step: u32) -> u32 {
    let signs = u32::from(discrepancy).wrapping_neg() & !step.wrapping_sub(length << 1);
    // Hides from the compiler that there are two cases that it could branch between.
    black_box((signs as i32 >> 31) as u32)
}
