-- Output tokens a second: each token by its own time inside the window, without those of failed requests.
WITH written AS (
    SELECT p.level, p.engine, p.repeat, sum(t.tokens) AS tokens
    FROM 'passes.parquet' p
    JOIN 'requests.parquet' r USING (engine, level, repeat)
    JOIN 'tokens.parquet' t ON t.request_id = r.request_id
    WHERE r.outcome IN ('ok', 'cancelled') AND t.time_ns BETWEEN p.window_start_ns AND p.window_end_ns
    GROUP BY ALL
)
SELECT level, engine, avg(coalesce(tokens, 0) * 1e9 / (window_end_ns - window_start_ns)) AS output_tokens_per_s
FROM 'passes.parquet' LEFT JOIN written USING (level, engine, repeat)
WHERE complete
GROUP BY ALL
ORDER BY level, engine;
