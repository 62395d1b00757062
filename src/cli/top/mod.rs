//! `dnsgate top`. The gateway sends a frame of counters and rankings each second, `history` turns the counters into
//! rates, and `view` draws them. Frames and key presses arrive on one channel, and each input redraws the screen.

mod history;
mod once;
mod view;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, ensure};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{sleep, timeout},
};

use self::history::History;
use super::remote::Remote;
use crate::{
    admin::socket::{ClientError, ControlClient, ReplyStream, TopFrame},
    config::Source,
};

/// Frames come every second, so a longer silence must not pass for live figures.
const SILENCE: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct TopArgs {
    /// Print one reading, which takes a second, and end
    #[arg(long)]
    once: bool,
    /// Print that reading as JSON
    #[arg(long, requires = "once")]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

enum TopInput {
    Frame(Box<TopFrame>),
    /// Why frames have stopped coming.
    Trouble(String),
    Terminal(io::Result<Event>),
}

pub async fn execute(source: Source, args: TopArgs) -> anyhow::Result<ExitCode> {
    ensure!(
        args.once || io::stdout().is_terminal(),
        "top needs a terminal; for a pipe or a file, use `dnsgate top --once`, `dnsgate status` or `dnsgate tail`"
    );
    let client = args.remote.client(&source)?;
    let frames = client.top().await?;
    if args.once {
        once::print(frames, args.json).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let (sender, inputs) = mpsc::channel(16);
    tokio::spawn(follow(client, frames, sender.clone()));
    std::thread::spawn(move || read_terminal(&sender));
    let result = show(&mut terminal, inputs).await;
    ratatui::restore();
    result.map(|()| ExitCode::SUCCESS)
}

/// Passes key presses and resizes on, until the view has ended. Reading the terminal blocks.
fn read_terminal(inputs: &mpsc::Sender<TopInput>) {
    loop {
        let input = TopInput::Terminal(event::read());
        if inputs.blocking_send(input).is_err() {
            return;
        }
    }
}

/// Passes frames on, and connects again after a restart.
async fn follow(
    client: ControlClient,
    frames: ReplyStream<TopFrame>,
    inputs: mpsc::Sender<TopInput>,
) {
    let mut connection = Ok(frames);
    while !inputs.is_closed() {
        let why = match connection {
            Ok(frames) => pass_on(frames, &inputs).await,
            Err(why) => why,
        };
        let _ = inputs.send(TopInput::Trouble(why.to_string())).await;
        sleep(RECONNECT_PAUSE).await;
        connection = client.top().await;
    }
}

/// Returns why the stream ended.
async fn pass_on(
    mut frames: ReplyStream<TopFrame>,
    inputs: &mpsc::Sender<TopInput>,
) -> ClientError {
    loop {
        let input = match timeout(SILENCE, frames.next()).await {
            Ok(Ok(frame)) => TopInput::Frame(Box::new(frame)),
            Ok(Err(why)) => return why,
            Err(_) => TopInput::Trouble(
                "the gateway has stopped sending figures; it may be frozen".into(),
            ),
        };
        // Without a receiver, the process is about to end.
        let _ = inputs.send(input).await;
    }
}

async fn show(
    terminal: &mut DefaultTerminal,
    mut inputs: mpsc::Receiver<TopInput>,
) -> anyhow::Result<()> {
    // To die of either signal would leave the terminal in raw mode.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut history = History::default();
    // A pause shows a copy of the history, while the history itself goes on growing.
    let mut paused: Option<History> = None;
    loop {
        let shown = paused.as_ref().unwrap_or(&history);
        terminal.draw(|screen| view::draw(screen, shown, paused.is_some()))?;
        let input = tokio::select! {
            Some(input) = inputs.recv() => input,
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        };
        match input {
            TopInput::Frame(frame) => history.add(*frame),
            TopInput::Trouble(why) => history.trouble = Some(why),
            TopInput::Terminal(event) => {
                let Event::Key(KeyEvent {
                    code, modifiers, ..
                }) = event?
                else {
                    continue;
                };
                match code {
                    KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => {
                        return Ok(());
                    }
                    KeyCode::Char(' ' | 'p') if paused.is_some() => paused = None,
                    KeyCode::Char(' ' | 'p') => paused = Some(history.clone()),
                    _ => {}
                }
            }
        }
    }
}
