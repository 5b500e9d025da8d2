//! `ramet doctor`.

use anyhow::Result;
use ramet_manager::{Check, Ramet};

use super::survey::Format;
use crate::{output, wording};

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    format: Format,
    /// Also print what a bug report needs to know of this machine. It holds no secret
    #[arg(long, conflicts_with = "json")]
    report: bool,
}

impl Doctor {
    pub fn run(self, ramet: &Ramet) -> Result<()> {
        let mut checks = ramet.doctor()?;
        for check in &mut checks {
            check.detail = wording::with_advice(check.detail.clone(), check.advice.take().as_ref());
        }
        if self.report {
            let facts =
                ramet.host_facts().into_iter().map(|(name, value)| format!("{name}\t{value}"));
            output::table("FACT\tVALUE", facts)?;
            output::line("")?;
            for check in &mut checks {
                check.detail = without_private_parts(&check.detail, ramet);
            }
        }
        let header = format!("ON THE {} HOST\tOK\tDETAIL", ramet.config().host).to_uppercase();
        self.format.print(&checks, &header, |Check { name, ok, detail, .. }| {
            format!("{name}\t{}\t{detail}", if *ok { "yes" } else { "NO" })
        })
    }
}

/// Folders name their users, and apt's errors quote URLs, which may hold a login.
fn without_private_parts(detail: &str, ramet: &Ramet) -> String {
    let config = ramet.config();
    let mut detail = detail.to_owned();
    for (folder, name) in
        [(config.cache_folder(), "$RAMET_CACHE"), (config.home.clone(), "$RAMET_HOME")]
    {
        detail = detail.replace(&*folder.to_string_lossy(), name);
    }
    let words = detail.split(' ').map(|word| if word.contains("://") { "URL" } else { word });
    words.collect::<Vec<_>>().join(" ")
}
