//! Text that is drawn over itself on a terminal.

use anstream::{AutoStream, ColorChoice};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::grid::{DIM, styled};

#[derive(Clone)]
pub struct Panel {
    bar: ProgressBar,
    has_colour: bool,
}

impl Panel {
    /// None where stdout is no terminal.
    pub fn on_stdout() -> Option<Panel> {
        Panel::on(ProgressDrawTarget::stdout(), AutoStream::choice(&std::io::stdout()))
    }

    pub fn on_stderr() -> Option<Panel> {
        Panel::on(ProgressDrawTarget::stderr(), AutoStream::choice(&std::io::stderr()))
    }

    fn on(target: ProgressDrawTarget, colour: ColorChoice) -> Option<Panel> {
        let bar = ProgressBar::with_draw_target(None, target).with_style(ProgressStyle::with_template("{msg}").ok()?);
        (!bar.is_hidden()).then_some(Panel { bar, has_colour: colour != ColorChoice::Never })
    }

    /// What has scrolled away cannot be drawn over, so the text is cut to the terminal's height.
    pub fn draw(&self, text: &str) {
        let text = crate::secrets::redact(text);
        let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
        if let Some(room) = super::grid::height().filter(|height| lines.len() > *height) {
            let hidden = lines.drain(room.saturating_sub(1)..).count();
            lines.push(styled(DIM, &format!("… {hidden} more lines in a taller window")));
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
