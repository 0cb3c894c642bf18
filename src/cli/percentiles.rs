//! The flag that asks `run` and `report` for more percentiles.

const MAX_PERCENTILES: usize = 20;

#[derive(clap::Args)]
pub struct Percentiles {
    /// Latency percentiles to show besides p50, p95 and p99, as in 90,99.9
    #[arg(long, value_name = "LIST", visible_alias = "metric-percentiles", value_parser = parse)]
    percentiles: Option<std::vec::Vec<f64>>,
}

impl Percentiles {
    pub fn asked(&self) -> Option<Vec<f64>> {
        self.percentiles.clone()
    }
}

fn parse(text: &str) -> Result<Vec<f64>, String> {
    let percentile = |item: &str| {
        let number = item.trim().trim_start_matches(['p', 'P']).trim_end_matches('%').parse::<f64>().ok();
        let number = number.filter(|number| (0.001..=99.999).contains(number));
        number.ok_or_else(|| format!("`{item}` is not a percentile from 0.001 to 99.999; write a list like 90,99.9"))
    };
    let mut percentiles = text.split(',').map(percentile).collect::<Result<Vec<_>, _>>()?;
    percentiles.sort_by(f64::total_cmp);
    percentiles.dedup();
    if percentiles.len() > MAX_PERCENTILES {
        return Err(format!("the limit is {MAX_PERCENTILES} percentiles"));
    }
    Ok(percentiles)
}
