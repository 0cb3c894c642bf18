//! Which probe points were found and which were missed, from the notes that the processes of the engine wrote.

use std::collections::HashMap;

use super::attribute::ProbeCall;
use super::manifest::ProbeManifest;
use super::notes::Notes;
use super::table::{Mechanism, Upstream};
use crate::model::{Coverage, Found, Links, Missed};

impl Links {
    fn of(upstream: &Upstream, notes: &Notes) -> Option<Links> {
        // A development build's version names no tag.
        let release = notes.version.as_ref().filter(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'));
        let revision = notes.commit.clone().or_else(|| Some(upstream.tag.replace("{version}", release?)))?;
        Some(Links { base: upstream.url.replace("{revision}", &revision), within: upstream.within.clone() })
    }
}

impl Coverage {
    pub(super) fn of(manifest: &ProbeManifest, processes: &[Notes]) -> Coverage {
        let mut coverage = Coverage::default();
        let probes = &manifest.probes;
        for (number, point) in probes.points.iter().enumerate() {
            let found = found(number, processes);
            if found.is_empty() {
                let reason = why_missed(number, probes.mechanism, processes);
                let marks = point.mark.iter().chain(point.mark_by_value.values()).copied().collect();
                coverage.missed.push(Missed { name: point.name.clone(), reason, optional: point.optional, marks });
            }
            coverage.found.extend(found);
        }
        coverage.mechanism = coverage.found.iter().map(|found| found.by).min();
        coverage.upstream = processes.iter().find_map(|notes| Links::of(probes.upstream.as_ref()?, notes));
        let not_loaded =
            processes.is_empty().then(|| manifest.obstacle.as_deref().unwrap_or(why_not_loaded(probes.mechanism)));
        for note in processes.iter().flat_map(|notes| &notes.remarks).map(String::as_str).chain(not_loaded) {
            coverage.note(note);
        }
        coverage
    }

    pub fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }

    /// Merges a later reading of the same engine, which may have imported more modules since.
    pub fn add(&mut self, mut later: Coverage) {
        self.events = self.events.saturating_add(later.events);
        self.events_lost = self.events_lost.saturating_add(later.events_lost);
        later.notes.iter().for_each(|note| self.note(note));
        for found in &mut later.found {
            let is_same =
                |known: &&Found| (&known.name, &known.file, known.line) == (&found.name, &found.file, found.line);
            found.events += self.found.iter().find(is_same).map_or(0, |known| known.events);
        }
        if later.found.len() >= self.found.len() {
            self.mechanism = later.mechanism;
            self.upstream = later.upstream;
            self.found = later.found;
            self.missed = later.missed;
        }
    }

    pub(super) fn count(&mut self, calls: &[ProbeCall]) {
        self.events = calls.len() as u64;
        let mut counts: HashMap<_, u64> = HashMap::new();
        for ProbeCall { site, .. } in calls {
            *counts.entry((&*site.name, site.file.as_deref(), site.line)).or_default() += 1;
        }
        for found in &mut self.found {
            found.events = counts.get(&(&found.name, found.file.as_deref(), found.line)).copied().unwrap_or(0);
        }
        // Overloads without a line cannot be told apart.
        self.found.dedup();
    }
}

fn found(point: usize, processes: &[Notes]) -> Vec<Found> {
    let mut all = Vec::new();
    for notes in processes {
        for site in notes.sites.values().filter(|site| site.point == point) {
            let Some(&by) = notes.placed.get(&site.site) else { continue };
            let file = site.file.as_deref().map(str::to_owned);
            let found = Found { name: site.name.to_string(), file, line: site.line, by, events: 0 };
            if !all.contains(&found) {
                all.push(found);
            }
        }
    }
    all
}

fn why_missed(point: usize, mechanism: Mechanism, processes: &[Notes]) -> String {
    let stated = processes.iter().find_map(|notes| notes.missed.get(&point).cloned());
    stated.unwrap_or_else(|| match mechanism {
        _ if processes.iter().all(|notes| notes.sites.is_empty()) => "nothing was probed".to_owned(),
        Mechanism::Python => "its module was not imported".to_owned(),
        Mechanism::Native => "the system did not let its code be changed".to_owned(),
    })
}

fn why_not_loaded(mechanism: Mechanism) -> &'static str {
    match mechanism {
        Mechanism::Python => {
            "no process of the engine loaded the probes: it must keep PYTHONPATH, run without -E, -I and -S, \
             and be able to write to the probe folder"
        }
        Mechanism::Native => {
            "no process of the engine loaded the probes: it must be dynamically linked, keep LD_PRELOAD, \
             and be able to run abreast and write to the probe folder"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Probes;

    fn coverage(notes: &str) -> Coverage {
        let mut probes = Probes::planted("python", "{ name = 'f', file = 'e/a.py' }, { name = 'g', file = 'e/b.py' }");
        probes.upstream = toml::from_str("url = 'https://host/{revision}/'\ntag = 'v{version}'\nwithin = 'e/'").ok();
        Coverage::of(&ProbeManifest { probes, source: None, obstacle: None }, &[Notes::parse(notes.as_bytes())])
    }

    #[test]
    fn a_release_links_to_its_own_files_only() {
        let links = coverage(r#"{"version":"1.2.3"}"#).upstream.unwrap();
        assert_eq!(links.to("e/a.py", Some(7)).as_deref(), Some("https://host/v1.2.3/e/a.py#L7"));
        assert_eq!(links.to("uvicorn/server.py", Some(7)), None);
    }

    #[test]
    fn a_development_build_has_no_links() {
        assert_eq!(coverage(r#"{"version":"1.2.4.dev17"}"#).upstream, None);
    }

    #[test]
    fn every_point_is_found_or_missed_with_a_reason() {
        let coverage = coverage(
            r#"{"found":{"site":0,"point":0,"name":"f","file":"e/a.py","line":3}}
               {"placed":{"site":0,"by":"monitoring"}}
               {"missed":{"poi"#,
        );
        assert_eq!((coverage.found.len(), coverage.found[0].line), (1, Some(3)));
        assert_eq!(
            coverage.missed,
            [Missed {
                name: "g".into(),
                reason: "its module was not imported".into(),
                optional: false,
                marks: Vec::new()
            }]
        );
    }
}
