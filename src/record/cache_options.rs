//! The fields with which a client keeps its request from the cache.

use serde_json::Value;

use crate::model::BreakKind;

#[derive(Clone)]
pub struct CacheOptions {
    is_off: bool,
    salt: Option<String>,
}

impl CacheOptions {
    pub fn of(body: &Value) -> CacheOptions {
        CacheOptions { is_off: body["cache_prompt"] == false, salt: body["cache_salt"].as_str().map(str::to_owned) }
    }

    /// What keeps this request from the previous turn's cache, if the engine heeds it.
    pub fn break_after(&self, previous: &CacheOptions) -> Option<BreakKind> {
        let changed_salt = (self.salt != previous.salt).then_some(BreakKind::CacheSaltChanged);
        self.is_off.then_some(BreakKind::CacheTurnedOff).or(changed_salt)
    }

    /// Prompts share hashes only within one scope. A request that turns the cache off has its own.
    pub fn scope(&self, id: u64) -> Option<String> {
        if self.is_off { Some(format!("off {id}")) } else { self.salt.as_ref().map(|salt| format!("salt {salt}")) }
    }
}
