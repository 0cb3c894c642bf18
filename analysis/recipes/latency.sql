-- TTFT and TPOT percentiles, as summary.json has them. Run any recipe inside a run folder:
--   duckdb < /path/to/analysis/recipes/latency.sql
WITH timed AS (
    SELECT level, engine,
           (first_token_ns - CASE WHEN users IS NULL THEN due_ns ELSE sent_ns END) / 1e6 AS ttft_ms,
           nullif(last_token_ns - first_token_ns, 0) / nullif(output_tokens - coalesce(hidden_reasoning_tokens, 0) - 1, 0) / 1e6 AS tpot_ms
    -- The union adds the column to a run of an earlier release, which lacks it.
    FROM (FROM 'requests.parquet' UNION ALL BY NAME SELECT NULL::INTEGER AS hidden_reasoning_tokens WHERE false)
    WHERE phase = 'measured' AND outcome = 'ok' AND NOT model_load
)
SELECT level, engine, count(*) AS requests,
       quantile_disc(ttft_ms, 0.5) AS ttft_p50_ms, quantile_disc(ttft_ms, 0.99) AS ttft_p99_ms,
       quantile_disc(tpot_ms, 0.5) AS tpot_p50_ms, quantile_disc(tpot_ms, 0.99) AS tpot_p99_ms
FROM timed
GROUP BY ALL
ORDER BY level, engine;
