//! Text that is drawn over itself on a terminal.

use std::io::{Write, stderr, stdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use anstream::{AutoStream, ColorChoice};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::terminal::{styled, terminal_size};
use crate::report::document::Tone;

const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(Clone)]
pub struct Panel {
    bar: ProgressBar,
    stream: fn() -> Box<dyn Write>,
    has_colour: bool,
    /// The terminal's width when it was last drawn.
    columns: Arc<AtomicU16>,
}

impl Panel {
    /// None where stdout is no terminal.
    pub fn on_stdout() -> Option<Panel> {
        Panel::on(ProgressDrawTarget::stdout(), || Box::new(stdout()), AutoStream::choice(&stdout()))
    }

    pub fn on_stderr() -> Option<Panel> {
        Panel::on(ProgressDrawTarget::stderr(), || Box::new(stderr()), AutoStream::choice(&stderr()))
    }

    fn on(target: ProgressDrawTarget, stream: fn() -> Box<dyn Write>, colour: ColorChoice) -> Option<Panel> {
        let bar = ProgressBar::with_draw_target(None, target).with_style(ProgressStyle::with_template("{msg}").ok()?);
        let (has_colour, columns) = (colour != ColorChoice::Never, Arc::default());
        (!bar.is_hidden()).then_some(Panel { bar, stream, has_colour, columns })
    }

    pub fn draw(&self, text: &str) {
        let (columns, rows) = terminal_size().unwrap_or((u16::MAX, u16::MAX));
        // A window that got narrower has folded the old lines, so where they begin is no longer known.
        if self.columns.swap(columns, Ordering::Relaxed) > columns {
            self.aside(|| _ = (self.stream)().write_all(CLEAR_SCREEN));
        }
        // What has scrolled away cannot be drawn over.
        let mut lines: Vec<String> = crate::secrets::redact(text).lines().map(str::to_owned).collect();
        if lines.len() > rows.into() {
            let hidden = lines.drain(usize::from(rows - 1)..).count();
            lines.push(styled(Tone::Faint, &format!("… {hidden} more lines in a taller window")));
        }
        let text = lines.join("\n");
        self.bar.set_message(if self.has_colour { text } else { anstream::adapter::strip_str(&text).to_string() });
    }

    /// Lets `print` write above it.
    pub fn aside(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }
}
