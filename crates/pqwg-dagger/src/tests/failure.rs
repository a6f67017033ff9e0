//! The probability that decapsulation fails, from the parameters alone.
//!
//! In units of 1/q, the two sides' values differ by `e'ᵀs - eᵀs'`, where e and e' are rounding
//! errors, and by what rounding from p to T drops. As in Saber's analysis, all are taken to be
//! independent, and the rounding errors uniform.

const Q: i64 = 1 << 13;
const COEFFICIENTS: i64 = 256;
const RANK: i64 = 3;
const MU: i64 = 8;

/// A distribution modulo q.
#[derive(Clone)]
struct Law(Vec<f64>);

impl Law {
    /// Of equally likely outcomes.
    fn of(outcomes: impl Iterator<Item = i64>) -> Law {
        let outcomes: Vec<_> = outcomes.collect();
        let mut law = vec![0.0; Q as usize];
        for outcome in &outcomes {
            law[outcome.rem_euclid(Q) as usize] += 1.0 / outcomes.len() as f64;
        }
        Law(law)
    }

    /// Leaves out what is too rare to matter, even for Saber.
    fn outcomes(&self) -> Vec<(i64, f64)> {
        (0..Q).zip(self.0.iter().copied()).filter(|&(_, p)| p > 1e-60).collect()
    }

    fn combine(&self, other: &Law, operation: impl Fn(i64, i64) -> i64) -> Law {
        let (mut law, others) = (vec![0.0; Q as usize], other.outcomes());
        for (a, p_a) in self.outcomes() {
            for &(b, p_b) in &others {
                law[operation(a, b).rem_euclid(Q) as usize] += p_a * p_b;
            }
        }
        Law(law)
    }

    fn plus(&self, other: &Law) -> Law {
        self.combine(other, |a, b| a + b)
    }

    fn sum_of(&self, count: i64) -> Law {
        match count {
            1 => self.clone(),
            _ if count % 2 == 1 => self.sum_of(count - 1).plus(self),
            _ => self.plus(self).sum_of(count / 2),
        }
    }
}

/// log2 of the union bound over all coefficients.
fn failure_exponent(p: i64, t: i64) -> f64 {
    let binomial = Law::of((0..1u32 << MU).map(|bits| i64::from(bits.count_ones()) - MU / 2));
    let rounding = Law::of(-Q / p / 2..Q / p / 2);
    let products = binomial.combine(&rounding, |a, b| a * b).sum_of(2 * RANK * COEFFICIENTS);
    let reconciliation = Law::of(-Q / t / 2..Q / t / 2);
    let outcomes = products.plus(&reconciliation).outcomes();
    let wrong = outcomes.iter().filter(|(error, _)| (Q / 4..3 * Q / 4).contains(error));
    (COEFFICIENTS as f64 * wrong.map(|(_, p)| p).sum::<f64>()).log2()
}

#[test]
fn dagger_fails_as_often_as_the_paper_says() {
    // The moduli are read back from the sizes of what the C code sends.
    let p_bits = (crate::PUBLIC_KEY_LEN as i64 - 32) * 8 / (RANK * COEFFICIENTS);
    let t_bits = crate::CIPHERTEXT_LEN as i64 * 8 / COEFFICIENTS - RANK * p_bits;
    let exponent = failure_exponent(1 << p_bits, 1 << t_bits);
    println!("2^{exponent:.3}");
    assert!((exponent + 25.25).abs() < 0.1, "2^{exponent}");
}

#[test]
fn the_same_sum_gives_sabers_published_figure() {
    let exponent = failure_exponent(1 << 10, 1 << 4);
    assert!((exponent + 136.0).abs() < 0.5, "2^{exponent}");
}
