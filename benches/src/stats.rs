//! Summaries of samples.

/// A set of measurements. Each summary of an empty one is NaN.
#[derive(Clone, Debug, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    /// The middle value, or the mean of the middle two.
    pub fn median(&self) -> f64 {
        match self.0.len() {
            0 => f64::NAN,
            len => self.0[(len - 1) / 2].midpoint(self.0[len / 2]),
        }
    }

    /// The arithmetic mean.
    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// The sample standard deviation.
    pub fn deviation(&self) -> f64 {
        let mean = self.mean();
        let squares: f64 = self.0.iter().map(|value| (value - mean).powi(2)).sum();
        (squares / self.0.len().saturating_sub(1) as f64).sqrt()
    }

    /// The least value.
    pub fn least(&self) -> f64 {
        self.0.first().copied().unwrap_or(f64::NAN)
    }

    /// The greatest value.
    pub fn greatest(&self) -> f64 {
        self.0.last().copied().unwrap_or(f64::NAN)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Samples {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Samples(values)
    }
}

/// Writes `value` with three significant digits, or all of its whole part. NaN is a dash.
pub fn figure(value: f64) -> String {
    if !value.is_finite() {
        return "–".into();
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summaries() {
        let samples: Samples = [9.0, 1.0, 2.0, 4.0].into_iter().collect();
        assert_eq!((samples.median(), samples.mean()), (3.0, 4.0));
        assert_eq!((samples.least(), samples.greatest()), (1.0, 9.0));
        assert_eq!(figure(samples.deviation()), "3.56");
        assert_eq!(figure(Samples::default().median()), "–");
        assert_eq!(figure(Samples::default().deviation()), "–");
        assert_eq!([1234.5, 12.34, 0.01234].map(figure), ["1234", "12.3", "0.0123"]);
    }
}
