//! Lining up the cells of a table.

/// A fingerprint fits. A longer cell shifts only its own line.
const MAX_WIDTH: usize = 44;

/// The width of each column.
pub struct Columns<const N: usize>([usize; N]);

impl<const N: usize> Columns<N> {
    pub fn fitting(rows: impl Iterator<Item = [String; N]>) -> Self {
        let mut widths = [0; N];
        for row in rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().clamp(*width, MAX_WIDTH);
            }
        }
        Self(widths)
    }

    pub fn pad(&self, row: [String; N]) -> [String; N] {
        std::array::from_fn(|i| format!("{:1$}", row[i], self.0[i]))
    }
}

pub fn line(cells: &[String]) -> String {
    cells.join("  ").trim_end().to_owned()
}

/// A line for the head, and one for each row.
pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]> + Clone,
) -> String {
    let lines = std::iter::once(head.map(str::to_owned)).chain(rows);
    let columns = Columns::fitting(lines.clone());
    lines.map(|cells| line(&columns.pad(cells)) + "\n").collect()
}
