//! Shortens the paths of the machine that ran to their last part, since a report is made to be posted.

/// These are the same on every machine.
const SYSTEM_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// A path inside a longer text follows one of these, or white space.
const BEFORE_PATH: &str = "=:,;\"'([{<>|&";
const AFTER_PATH: &str = ":,;\"')]}<>|&";

pub struct LocalPaths {
    /// Stands before a name that replaces a path inside a text.
    prefix: &'static str,
    /// Each path with the name that it was given.
    named: Vec<(String, String)>,
    kept_folders: Vec<String>,
}

pub fn is_path(text: &str) -> bool {
    ["/", "~/", "./", "../"].iter().any(|start| text.starts_with(start)) && !text.starts_with("//")
}

impl LocalPaths {
    pub fn new(prefix: &'static str) -> LocalPaths {
        LocalPaths { prefix, named: Vec::new(), kept_folders: SYSTEM_FOLDERS.map(String::from).into() }
    }

    /// The names given so far.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.named.iter().map(|(_, name)| name.as_str())
    }

    /// The last part of a path. Another path that ends alike, such as a second build, gets a numbered folder.
    pub fn name(&mut self, path: &str) -> String {
        if self.is_kept(path) {
            return path.to_owned();
        }
        let path = path.trim_end_matches('/');
        if let Some((_, name)) = self.named.iter().find(|(known, _)| known == path) {
            return name.clone();
        }
        let name = match self.named.iter().filter(|(known, _)| last_part(known) == last_part(path)).count() {
            0 => last_part(path).to_owned(),
            earlier => format!("{}/{}", earlier + 1, last_part(path)),
        };
        self.named.push((path.to_owned(), name.clone()));
        name
    }

    fn is_kept(&self, path: &str) -> bool {
        self.kept_folders.iter().any(|folder| std::path::Path::new(path).starts_with(folder))
    }

    /// A command's words. A path inside a container stays, since it is the same wherever the container runs.
    pub fn in_words(&mut self, words: &[String]) -> Vec<String> {
        let mounts = words.windows(2).filter(|pair| pair[0] == "-v" || pair[0] == "--volume");
        for mut sides in mounts.map(|pair| pair[1].split(':')) {
            if let (Some(host), Some(container)) = (sides.next(), sides.next())
                && container.starts_with('/')
                && !host.starts_with(container)
            {
                self.kept_folders.push(container.to_owned());
            }
        }
        words.iter().map(|word| self.in_word(word)).collect()
    }

    /// A word that is one path may hold spaces.
    pub fn in_word(&mut self, word: &str) -> String {
        let (flag, value) = word.split_at(word.find('=').filter(|_| !is_path(word)).map_or(0, |at| at + 1));
        let is_one_path =
            is_path(value) && !value.contains([':', ',']) && !value.contains(" -") && !value.contains(" /");
        if is_one_path { self.in_text(flag) + &self.replace(value) } else { self.in_text(word) }
    }

    pub fn in_text(&mut self, text: &str) -> String {
        let text = text.replace("file:///", "/");
        let mut shortened = String::new();
        let mut rest = text.as_str();
        while let Some(next) = rest.chars().next() {
            let before = shortened.chars().next_back();
            let mut length = next.len_utf8();
            if before.is_none_or(|c| c.is_whitespace() || BEFORE_PATH.contains(c)) && is_path(rest) {
                let is_quoted = matches!(before, Some('"' | '\''));
                length = rest
                    .find(|c: char| AFTER_PATH.contains(c) || (c.is_whitespace() && !is_quoted))
                    .unwrap_or(rest.len());
                shortened += &self.replace(&rest[..length]);
            } else {
                shortened.push(next);
            }
            rest = &rest[length..];
        }
        shortened
    }

    /// One part alone, such as `/v1`, names no folder of the machine and may be part of an address.
    fn replace(&mut self, path: &str) -> String {
        let is_one_part = path.strip_prefix('/').is_some_and(|rest| !rest.contains('/'));
        if is_one_part || self.is_kept(path) { path.to_owned() } else { self.prefix.to_owned() + &self.name(path) }
    }
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().filter(|part| !["", ".", "..", "~"].contains(part)).unwrap_or("folder")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shortened(words: &[&str]) -> Vec<String> {
        LocalPaths::new("./").in_words(&words.iter().map(|word| word.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn a_path_is_found_wherever_it_stands_in_a_word() {
        let words =
            ["/home/a/My Models/m.gguf", "--lora=~/x/l.bin", r#"{"model": "/srv/my draft/d"}"#, "/a/lib:../b/lib"];
        assert_eq!(shortened(&words), ["./m.gguf", "--lora=./l.bin", r#"{"model": "./d"}"#, "./lib:./2/lib"]);
        assert_eq!(shortened(&["exec /opt/é/serve -m file:///a/m"]), ["exec ./serve -m ./m"]);
    }

    #[test]
    fn addresses_model_ids_devices_and_paths_inside_a_container_stay() {
        let words = ["http://host:80/a/b", "org/model", "/v1", "/dev/dri/card0", "tokens/s", "a / b"];
        assert_eq!(shortened(&words), words);
        assert_eq!(shortened(&["-v", "/home/a/w:/data/w", "/data/w/m.gguf"]), ["-v", "./w:/data/w", "/data/w/m.gguf"]);
        assert_eq!(shortened(&["-v", "/home/a/w:/home/a/w"]), ["-v", "./w:./w"]);
    }
}
