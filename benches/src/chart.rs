//! Bar charts, as SVG. Every bar starts at zero and carries its figure.

use crate::stats::figure;

const COLUMNS: usize = 2;
const MARGIN: usize = 20;
const PANEL_WIDTH: usize = 420;
const LABEL_WIDTH: usize = 112;
const LONGEST_BAR: f64 = 240.0;
const TITLE_HEIGHT: usize = 52;
const HEADING_HEIGHT: usize = 44;
const ROW_HEIGHT: usize = 24;

/// Panels, two to a row.
pub struct Chart {
    /// The headline, and the picture's alternative text.
    pub title: String,
    /// One for each measure.
    pub panels: Vec<Panel>,
}

/// One measure of several programs.
pub struct Panel {
    /// The measure.
    pub heading: &'static str,
    /// Its unit, and which way is better.
    pub note: &'static str,
    /// From top to bottom.
    pub bars: Vec<Bar>,
}

/// One program's figure.
pub struct Bar {
    /// The program.
    pub label: String,
    /// NaN draws no bar.
    pub value: f64,
    /// Ours are in colour, and rivals in grey.
    pub ours: bool,
}

impl Chart {
    /// Draws the chart. It has a background of its own, to be legible on dark pages too.
    pub fn to_svg(&self) -> String {
        let mut body = text(MARGIN, 32, r#"font-size="17" font-weight="600""#, &self.title);
        let mut height = TITLE_HEIGHT;
        for row in self.panels.chunks(COLUMNS) {
            for (column, panel) in row.iter().enumerate() {
                body += &panel.draw(MARGIN + column * PANEL_WIDTH, height);
            }
            let bars = row.iter().map(|panel| panel.bars.len()).max().unwrap_or(0);
            height += HEADING_HEIGHT + bars * ROW_HEIGHT + MARGIN;
        }
        let width = MARGIN + COLUMNS * PANEL_WIDTH;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" role=\"img\" fill=\"#1f2328\" font-size=\"13\" \
             font-family=\"system-ui, Helvetica, Arial, sans-serif\">\n<title>{}</title>\n\
             <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#fff\"/>\n{body}</svg>\n",
            escape(&self.title),
        )
    }
}

impl Panel {
    fn draw(&self, x: usize, y: usize) -> String {
        let mut svg = text(x, y + 14, r#"font-size="14" font-weight="600""#, self.heading);
        svg += &text(x, y + 32, r##"font-size="12" fill="#59636e""##, self.note);
        let greatest = self.bars.iter().map(|bar| bar.value).fold(0.0, f64::max);
        for (row, bar) in self.bars.iter().enumerate() {
            let (left, top) = (x + LABEL_WIDTH, y + HEADING_HEIGHT + row * ROW_HEIGHT);
            let length = (bar.value / greatest * LONGEST_BAR).ceil() as usize;
            let colour = if bar.ours { "#0969da" } else { "#afb8c1" };
            svg += &text(left - 8, top + 14, r#"text-anchor="end""#, &bar.label);
            svg += &format!(
                "<rect x=\"{left}\" y=\"{top}\" width=\"{length}\" height=\"18\" fill=\"{colour}\"/>\n"
            );
            svg += &text(left + length + 6, top + 14, r#"font-size="12""#, &figure(bar.value));
        }
        svg
    }
}

fn text(x: usize, y: usize, style: &str, content: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\" {style}>{}</text>\n", escape(content))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
