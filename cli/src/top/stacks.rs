//! The third screen: the open job's stacks. They are read once for each press of the key.

use std::path::PathBuf;

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;
use tokio::sync::mpsc;

use crate::client::Client;
use crate::stacks;
use crate::view::text::escaped;

#[derive(Default)]
pub struct StacksScreen {
    /// `None` until the daemon has answered.
    pub text: Option<String>,
    /// The lines that are scrolled away.
    pub offset: u16,
}

/// Sends the job's ID and the text to show.
pub async fn fetch(runtime_dir: PathBuf, job: String, sender: mpsc::UnboundedSender<(String, String)>) {
    let answer = async { stacks::ask(&Client::connect_or_runs(&runtime_dir).await?, Some(&job)).await };
    let text = match answer.await {
        Ok(answer) => stacks::text(answer, false),
        Err(error) => escaped(&format!("Cannot show them: {error:#}")),
    };
    let _ = sender.send((job, text));
}

pub fn draw(frame: &mut Frame, area: Rect, screen: &mut StacksScreen) {
    let lines = screen.text.as_deref().unwrap_or("  Reading the stacks").lines();
    let lines = Vec::from_iter(
        lines.map(|line| if line.starts_with("  >") { line.bold().into() } else { Line::from(line) }),
    );
    screen.offset =
        screen.offset.min(u16::try_from(lines.len()).unwrap_or(u16::MAX).saturating_sub(area.height));
    frame.render_widget(Paragraph::new(lines).scroll((screen.offset, 0)), area);
}
