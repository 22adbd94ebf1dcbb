//! The bar chart of the comparison with peers.

use crate::report::Spread;

const NAME_WIDTH: f64 = 250.0;
const BAR_WIDTH: f64 = 400.0;
const ROW_HEIGHT: usize = 28;

pub struct Bar {
    pub name: &'static str,
    pub value: Spread,
    pub is_ours: bool,
}

/// An SVG with a bar for each median, and a line from the least to the most.
pub fn draw(title: &str, bars: &[Bar]) -> String {
    let scale = BAR_WIDTH / bars.iter().map(|bar| bar.value.most.0).fold(f64::EPSILON, f64::max);
    let rows = bars.iter().zip((2..).map(|row| row * ROW_HEIGHT)).map(|(Bar { name, value, is_ours }, y)| {
        let [least, median, most] = [value.least, value.median, value.most].map(|figure| (figure.0 * scale).round());
        let (name, colour) = (name.replace('`', ""), if *is_ours { "#2f81f7" } else { "#afb8c1" });
        format!(
            r##"<g transform="translate({NAME_WIDTH} {y})"><text x="-10" y="5" text-anchor="end">{name}</text><rect y="-10" width="{median}" height="20" fill="{colour}"/><path d="M{least} 0H{most}" stroke="#1f2328"/><text x="{most}" dx="8" y="5">{}</text></g>"##,
            value.median
        )
    });
    let (width, height) = (NAME_WIDTH + BAR_WIDTH + 60.0, (bars.len() + 2) * ROW_HEIGHT);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="14" fill="#1f2328">
<rect width="100%" height="100%" fill="white"/><text x="16" y="24" font-weight="bold">{title}</text>
{}
</svg>
"##,
        rows.collect::<Vec<_>>().join("\n")
    )
}
